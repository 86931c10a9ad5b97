"""Brings the settings of rows to the device, without a wait, and keeps them there while they do not change."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


class Tables:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._kept: dict[tuple[str, int], tuple[Sequence[Any], Tensor]] = {}

    def upload(self, table: Tensor) -> Tensor:
        return table.to(self._device, non_blocking=True)

    def kept(self, name: str, sources: Sequence[Any], make: Callable[[], Tensor]) -> Tensor:
        """`make()` on the device. It runs again only if `sources`, one for each row, have changed."""
        key = name, len(sources)  # So that a prompt between two decode steps does not displace their tables.
        if key not in self._kept or self._kept[key][0] != sources:
            self._kept[key] = sources, self.upload(make())
        return self._kept[key][1]

    def column(self, name: str, values: Sequence[float], dtype: torch.dtype = torch.float32) -> Tensor:
        return self.kept(name, values, lambda: torch.tensor(values, dtype=dtype).unsqueeze(1))


def padded(rows: Sequence[Any], padding: float, dtype: torch.dtype, width: int = 256) -> Tensor:
    """Each width is a graph to compile, so the width grows only in steps of four times.

    torch owns the memory, since the bridge needs the GIL to free numpy's after an upload.
    """
    longest = max(map(len, rows))
    while width < longest:
        width *= 4
    table = torch.full((len(rows), width), padding, dtype=dtype)
    for target, row in zip(table.numpy(), rows, strict=True):
        target[: len(row)] = row
    return table
