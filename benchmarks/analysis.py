"""Times the analysis of large traces: python benchmarks/analysis.py [EVENTS]

It records a stock MiniMax-M2 on the emulator, without graphs, and repeats one decode step until the trace is long
enough. Each size is then loaded and explained in a fresh process. Synthetic traces of awkward shapes follow.
"""

import multiprocessing
import resource
import runpy
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

import msgspec

from hpu_tp.analysis import events as ev
from hpu_tp.analysis.explain import explain
from hpu_tp.analysis.trace_file import load_traces, save_trace
from hpu_tp.launch.ranks import Ranks
from hpu_tp.settings import Settings

EXAMPLE = Path(__file__).parents[1] / "examples" / "stock_minimax.py"
MOST_SECONDS, MOST_MEGABYTES, MOST_GROWTH = 10, 1000, 12
RUNS = 3
_TENSOR_FIELDS = {"tensor", "parent", "reads", "listed", "writes", "results", "inputs", "outputs"}


def repeated(events: list[ev.Event]) -> Iterator[ev.Event]:
    """The events up to a steady decode step, and then that step for ever, with fresh tensors and Works."""
    starts = [index for index, event in enumerate(events) if event == ev.Step(ev.EXPLICIT_STEP)]
    previous, step = events[starts[-3] : starts[-2]], events[starts[-2] : starts[-1]]
    oldest, first = (next(e.results[0] for e in part if type(e) is ev.Compute) for part in (previous, step))
    works = sum(type(event) is ev.Collective for event in step)

    def shifted(event: ev.Event, times: int) -> ev.Event:
        def renumber(tensor: int | None) -> int | None:  # Weights and caches are older, and keep their numbers.
            return tensor + times * (first - oldest) if tensor and tensor >= lasting else tensor

        changes = {"work": event.work + times * works} if hasattr(event, "work") else {}
        for name in _TENSOR_FIELDS.intersection(event.__struct_fields__):
            value = getattr(event, name)
            changes[name] = tuple(map(renumber, value)) if isinstance(value, tuple) else renumber(value)
        return msgspec.structs.replace(event, **changes)

    lasting = min(event.tensor for event in step if type(event) is ev.Free)
    return chain(events[: starts[-1]], (shifted(event, times) for times in count(1) for event in step))


def write_traces(folder: Path, sizes: list[int]) -> None:
    command = [str(EXAMPLE), "--no-graphs", "--layers", "8"]
    outcome = Ranks(command, nproc=2, emulate=True, env={"HPU_TP_TRACE": str(folder)}).run()
    if not outcome.ok:
        sys.exit(outcome.diagnosis)
    trace = load_traces(folder)[0]
    for size in sizes:
        save_trace(
            msgspec.structs.replace(trace, events=list(islice(repeated(trace.events), size))), folder / str(size)
        )


def measure(folder: Path) -> tuple[float, float, int]:
    start = time.process_time()
    report = explain(load_traces(folder), Settings().isolate_bytes).report
    seconds = time.process_time() - start
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6, report.launches.whole_run


def in_fresh_process(function: Callable[..., Any], *args: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def growth_of_awkward_shapes(longest: int) -> Iterator[float]:
    shapes = runpy.run_path(str(EXAMPLE.parents[1] / "tests" / "analysis" / "shapes.py"))

    def seconds(trace: ev.Trace) -> float:
        start = time.process_time()
        explain([trace], Settings().isolate_bytes)
        return time.process_time() - start

    for shape in shapes["SHAPES"]:
        sizes = (longest // 10, longest)
        short, long = (min(seconds(shapes["trace_of"](shape, size)) for _ in range(RUNS)) for size in sizes)
        print(f"With {shape.__name__.replace('_', ' ')}: {long / short:.1f} times.")
        yield long / short


def main(events: int) -> int:
    sizes, seconds = [events // 10, events], []
    with tempfile.TemporaryDirectory() as name:
        in_fresh_process(write_traces, Path(name), sizes)  # Peak memory is inherited, so this process stays small.
        for size in sizes:
            best, megabytes, launches = min(in_fresh_process(measure, Path(name) / str(size)) for _ in range(RUNS))
            seconds.append(best)
            print(f"{size:>9,} events, {launches:>6,} launches: {best:5.2f} s of CPU, {megabytes:4.0f} MB at the peak")
    growth = seconds[1] / seconds[0]
    print(f"Ten times the events take {growth:.1f} times as long.")
    growth = max(growth, *growth_of_awkward_shapes(events // 125))
    return int(seconds[1] >= MOST_SECONDS or megabytes >= MOST_MEGABYTES or growth > MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 1_000_000))
