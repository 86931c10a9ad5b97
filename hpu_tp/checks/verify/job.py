"""What the built-in workload and its ranks tell each other."""

from pathlib import Path

from msgspec import Struct

MEMORY = "memory"
"""The name under which some runs also save the bytes in use on the host and on the device."""


class Batch(Struct, frozen=True):
    """A prefill, then a decode step for each row of `feed`. Fixed tokens keep a near tie from spreading."""

    prompts: list[list[int]]
    feed: list[list[int]]
    graphs: bool


class Job(Struct, frozen=True, kw_only=True):
    model: str
    layers: int
    dtype: str
    expert_parallel: bool
    batches: list[Batch]
    runs: int
    seed: int
    memory_every: int | None


def result_file(folder: Path, run: int, rank: int) -> Path:
    return folder / f"run-{run}-rank-{rank}.safetensors"
