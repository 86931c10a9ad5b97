"""What a benchmark found. These structs are also its JSON."""

import os
import platform
import statistics
from collections.abc import Sequence
from importlib.metadata import version
from typing import Literal

from msgspec import Struct

import hpu_tp

Source = Literal["counted-on-emulator", "timed-on-CPU", "counted-on-Gaudi", "timed-on-Gaudi", "estimated"]
Samples = dict[str, dict[str, list[float]]]
"""By row, then by column. All ranks return the same names, and as many samples."""


class Spread(Struct, frozen=True):
    """The median of some samples, and their quartiles."""

    median: float
    low: float
    high: float
    samples: int

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Spread":
        low, median, high = (percentile(samples, share) for share in (25, 50, 75))
        return cls(median, low, high, len(samples))


def percentile(samples: Sequence[float], share: int) -> float:
    return statistics.quantiles(samples, n=100, method="inclusive")[share - 1] if len(set(samples)) > 1 else samples[0]


class Table(Struct, frozen=True):
    """`rows` maps each row's name to its cells, by column."""

    title: str
    source: Source
    rows: dict[str, dict[str, Spread]]

    @classmethod
    def of(cls, title: str, source: Source, samples: Samples) -> "Table":
        rows = {row: {column: Spread.of(taken) for column, taken in cells.items()} for row, cells in samples.items()}
        return cls(title, source, rows)


class Figure(Struct, frozen=True):
    tables: list[Table]
    notes: list[str] = []


class BenchReport(Struct, frozen=True):
    """`failures` says why a figure is missing."""

    machine: str
    figures: dict[str, Figure]
    failures: dict[str, str] = {}


def describe_machine() -> str:
    return (
        f"{os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}, "
        f"torch {version('torch')}, hpu_tp {hpu_tp.__version__}"
    )
