"""What a benchmark found. These structs are also its JSON."""

import os
import platform
from importlib.metadata import version
from typing import Literal

import numpy as np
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


class Table(Struct, frozen=True):
    """`rows` maps each row's name to its cells, by column."""

    title: str
    source: Source
    rows: dict[str, dict[str, Spread]]

    @classmethod
    def of(cls, title: str, source: Source, samples: Samples) -> "Table":
        rows: dict[str, dict[str, Spread]] = {row: {} for row in samples}
        for row, cells in samples.items():
            for column, taken in cells.items():
                low, median, high = np.percentile(taken, (25, 50, 75)).tolist()
                rows[row][column] = Spread(median, low, high, len(taken))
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
