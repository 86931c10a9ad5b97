"""Traces of any length, each in a shape that invites a quadratic analysis."""

from hpu_tp.analysis import events as ev


def _collective(kind, work, source, target):
    return ev.Collective(kind, work, "0", (0, 1), True, (source,), (target,), (2,), "float32", 8, True, 1, 0)


def _product(source, result):
    return ev.Compute("mul", (source,), (), (), (result,), 1)


def sums_in_flight(numbers):
    for n in numbers:
        yield from (_product(1, n), ev.Mark(1, 0), _collective("all_reduce", n, n, n))
    yield from (ev.Wait(n, 1, 0) for n in numbers)


def unread_gathers(numbers):
    for n in numbers:
        yield from (_product(1, n), ev.Allocate(n + 1), ev.Mark(1, 0), _collective("all_gather", n, n, n + 1))
        yield ev.Wait(n, 1, 0)


def chain_of_views(numbers):
    for parent, n in zip([1, *numbers], numbers, strict=False):
        yield from (ev.View(n, parent, True, 1), _product(n, n + 1), ev.Mark(1, 0), _collective("all_reduce", n, n, n))
        yield ev.Wait(n, 1, 0)


def graphs_that_share_a_weight(numbers):
    for n in numbers:
        yield from (ev.Step(ev.EXPLICIT_STEP), ev.Graph("capture_begin", n, 1, 0), _product(1, n))
        yield from (ev.Graph("capture_end", n, 1, 0), ev.Graph("replay", n, 1, 0))


def replays_of_a_long_graph(numbers):
    yield ev.Graph("capture_begin", 1, 1, 0)
    yield from sums_in_flight(numbers)
    yield ev.Graph("capture_end", 1, 1, 0)
    for _ in numbers:
        yield from (ev.Step(ev.EXPLICIT_STEP), ev.Graph("replay", 1, 1, 0))


SHAPES = (sums_in_flight, unread_gathers, chain_of_views, graphs_that_share_a_weight, replays_of_a_long_graph)


def trace_of(shape, repeats):
    start = [ev.Location("", 0, ""), ev.Location("model.py", 1, "model"), ev.Allocate(1)]
    return ev.Trace(world_size=2, events=[*start, *shape(range(2, 2 + 2 * repeats, 2)), ev.End()])
