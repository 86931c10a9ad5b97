"""Each hazard without its cure, where it may do harm, and with it, where it must not."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from hpu_tp import bridge
from hpu_tp.analysis.events import Stack
from hpu_tp.checks.probe import patterns, tools
from hpu_tp.checks.probe.cases import RIGHT, Experiment, Heading, Seen, Setup
from hpu_tp.checks.probe.tools import compare, every_rank, gather_buffer, own, pending, total
from hpu_tp.collectives.transport import all_gather_single

STALL_SECONDS = 1.0
_WRONG, _HANGS, _UNKNOWN = "may be wrong", "hangs", "unknown"
_RELAUNCHES = 8

Program = Callable[[bool], Seen]
"""It gets whether to apply the cure."""
Release = Callable[[], object]


def experiments(stack: Stack) -> list[Experiment]:
    return [
        _protected("fresh producer", _on(patterns.fresh_product), "clean-operand"),
        *_hazard("earlier reader", "mark_step", _on(patterns.earlier_reader), setup="signalled"),
        _protected("computed operand with a reader", _on(patterns.computed_and_read), "ordered-reader"),
        _protected("view operand", _on(patterns.strided_view), "same-break"),
        *_hazard("in-place producer", "mark_step", _on(patterns.masked_and_overwritten), _UNKNOWN),
        *_hazard("permuted operand", "mark_step", _on(patterns.convolved)),
        *_hazard("cloned operand", "mark_step", _on(patterns.cloned), _UNKNOWN),
        *_hazard("operand with a twin", "mark_step", _on(patterns.twins), _UNKNOWN),
        *_hazard("dropped collective", "the Work kept", partial(_stalls, _drop), _HANGS),
        *_hazard("unflushed collective", "a wait", partial(_stalls, _leave_pending), _HANGS),
        _protected("result used without a wait", _used_without_wait),
        *_hazard("read through an older view", "a wait", _stale_read),
        *_hazard("write before the wait", "a wait", _write_before_wait),
        *_hazard("input overwritten", "the output used", _input_overwritten),
        *_hazard("skipped collective", "all ranks in it", partial(_stalls, _skip), _HANGS),
        *_hazard("send relaunched", "synchronize", _relaunched_send),
    ]


def _protected(name: str, program: Program, *rules: str) -> Experiment:
    return Heading("hazards", name, rules=rules), partial(program, False)


def _hazard(name: str, cure: str, program: Program, harm: str = _WRONG, setup: Setup = "plain") -> list[Experiment]:
    return [
        (Heading("hazards", name, harm, must_hold=False, setup=setup), partial(program, False)),
        (Heading("hazards", f"{name}, with {cure}", setup=setup), partial(program, True)),
    ]


def _on(pattern: patterns.Pattern) -> Program:
    return lambda cured: patterns.run_pattern(pattern, tools.guarded if cured else tools.unguarded, replays=False)


def _used_without_wait(cured: bool) -> Seen:
    x = pending()
    dist.all_reduce(x, async_op=True)
    return compare([x + 1], [total() + 1])


def _stale_read(cured: bool) -> Seen:
    x = pending()
    row = x[0]
    work = dist.all_reduce(x, async_op=True)
    if cured:
        work.wait()
    return compare([torch.cat([row, row])], [total()[0].repeat(2)])


def _write_before_wait(cured: bool) -> Seen:
    x, later = pending(), pending() + 1
    work = dist.all_reduce(x, async_op=True)
    if cured:
        work.wait()
    return compare([x.copy_(later)], [own() + 1])


def _input_overwritten(cured: bool) -> Seen:
    x, out = pending(), gather_buffer()
    all_gather_single(out, x)
    result = out.abs() if cured else out
    x.add_(1)
    bridge.mark_step()
    return compare([result], [torch.cat(every_rank())])


def _relaunched_send(cured: bool) -> Seen:
    """One recipe, launched again and again with other addresses."""
    rank = dist.get_rank()
    sent = [tools.values(0, draw=draw) for draw in range(_RELAUNCHES)]
    tensors = [(x if rank == 0 else torch.zeros_like(x)).to("hpu") for x in sent]
    for x in tensors:
        if rank == 0:
            dist.send(x, 1)
        elif rank == 1:
            dist.recv(x, 0)
        if cured:
            bridge.synchronize()
    return compare(tensors, sent) if rank == 1 else Seen(RIGHT)


def _stalls(slip: Callable[[Tensor, bool], Release], cured: bool) -> Seen:
    """The last rank slips in a gather, and sees whether rank 0 still gets its result.

    It then makes up for the slip, because to end a rank that is stuck on a device may take a reset.
    """
    x, finished = own().to("hpu"), tools.Signal()
    if dist.get_rank() < dist.get_world_size() - 1:
        seen = compare([_gather(x)], [torch.cat(every_rank())])
        if dist.get_rank() == 0:
            finished.send()
        return seen
    release = slip(x, cured)
    if finished.arrives_within(math.inf if cured else STALL_SECONDS):  # The case's own deadline still holds.
        return Seen(RIGHT)
    release()
    return Seen(_HANGS, False, f"rank 0 had no result after {STALL_SECONDS:g} s")


def _gather(x: Tensor) -> Tensor:
    all_gather_single(out := gather_buffer(), x)
    return out


def _drop(x: Tensor, cured: bool) -> Release:
    work = all_gather_single(gather_buffer(), x, async_op=True)
    if not cured:
        del work
    bridge.mark_step()
    return partial(_gather, x)


def _leave_pending(x: Tensor, cured: bool) -> Release:
    work = all_gather_single(gather_buffer(), x, async_op=True)
    if cured:
        work.wait()
    return work.wait


def _skip(x: Tensor, cured: bool) -> Release:
    if cured:
        _gather(x)
    return partial(_gather, x)
