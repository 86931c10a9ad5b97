"""The isolating op: it must change no value, add no launch, and cure the hazards that it is there for."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from hpu_tp import bridge
from hpu_tp.analysis.events import Stack
from hpu_tp.checks.probe import patterns, tools
from hpu_tp.checks.probe.cases import Experiment, Heading, Seen

_EXACT = "exact"
_FLOATS = ("float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "float64")
_OTHERS = ("int64", "int32", "int16", "int8", "uint8", "bool")
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_LARGEST_GAUDI2_E4M3 = 240


def experiments(stack: Stack) -> Iterator[Experiment]:
    for name in _FLOATS + _OTHERS:
        yield Heading("isolation", name, _EXACT), partial(_keeps_bits, name)
    yield Heading("isolation", "launches with an all_reduce of a view", "1", setup="counting"), _launches
    yield Heading("isolation", "feeds the other collectives"), _other_collectives
    cures = partial(patterns.run_pattern, reduce=tools.isolated)
    yield Heading("isolation", "cures the earlier reader", setup="signalled"), partial(cures, patterns.earlier_reader)
    yield Heading("isolation", "cures the permuted operand"), partial(cures, patterns.convolved)


def samples(dtype: torch.dtype) -> Tensor:
    """Every value of up to 16 bits. Wider dtypes get edges and random bits, within the 32 that a Gaudi keeps."""
    if dtype is torch.bool:
        return tools.values(0) > 3
    if dtype.itemsize <= 2:
        half = 2 ** (8 * dtype.itemsize - 1)
        every = torch.arange(-half, half).to(_BITS[dtype.itemsize])
        if dtype is torch.float8_e4m3fn:
            every = every[~(every.view(dtype).float().abs() > _LARGEST_GAUDI2_E4M3)]
        return every.view(dtype)
    drawn = torch.randint(-(2**31), 2**31, (4096,), generator=torch.Generator().manual_seed(0)).to(torch.int32)
    if not dtype.is_floating_point:
        return torch.cat([torch.tensor([0, 1, -1, 2**24 + 1, 2**31 - 1, -(2**31)]), drawn]).to(dtype)
    edges = torch.tensor([0, torch.inf, torch.nan, 2.0**-149, 2.0**-127, torch.finfo(torch.float32).max])
    return torch.cat([edges, -edges, drawn.view(torch.float32)]).to(dtype)


def changes(before: Tensor, after: Tensor) -> str:
    """Which kinds of value differ in their bits, if any. A NaN need only stay one."""
    bits = _BITS[before.dtype.itemsize]
    changed = before.view(bits) != after.view(bits)
    kinds = {}
    if before.dtype.is_floating_point:
        wide = before.double()
        changed &= ~(wide.isnan() & after.double().isnan())
        least = torch.finfo(torch.float32 if before.dtype is torch.float64 else before.dtype).smallest_normal
        denormal = (wide != 0) & (wide.abs() < least)
        kinds = {"zero": wide == 0, "infinite": wide.isinf(), "NaN": wide.isnan(), "denormal": denormal}
    counts = {kind: int((changed & mask).sum()) for kind, mask in kinds.items()}
    counts["ordinary"] = int(changed.sum()) - sum(counts.values())
    return ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)


def _keeps_bits(name: str) -> Seen:
    try:
        x = samples(getattr(torch, name)).to("hpu")
        stored = x.cpu()  # The upload may have changed values itself.
    except RuntimeError:
        return Seen("no such dtype", skipped=True)
    changed = changes(stored.reshape(-1), tools.communicator().operands.isolated(x).cpu())
    return Seen("changed", False, f"values changed: {changed}") if changed else Seen(_EXACT)


def _launches() -> Seen:
    before = bridge.launches()
    result = tools.isolated(tools.pending().view(-1))
    count = bridge.launches() - before
    del result
    return Seen(str(count), count == 1)


def _other_collectives() -> Seen:
    comm, rank = tools.communicator(), dist.get_rank()
    rows = tools.SHAPE[0] // comm.size

    def view() -> Tensor:
        return tools.pending()[: rows * comm.size]

    sent = [x[: rows * comm.size] for x in tools.every_rank()]
    shares = [x[rank * rows : (rank + 1) * rows] for x in sent]
    return tools.compare(
        [comm.all_gather(view(), 0), comm.reduce_scatter(view()), comm.all_to_all(view()), comm.broadcast(view(), 1)],
        [torch.cat(sent), torch.stack(shares).sum(0), torch.cat(shares), sent[1]],
    )
