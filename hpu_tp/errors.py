"""The errors that hpu_tp raises on purpose. Each message names the cause and the remedy."""

from collections.abc import Iterable


class HpuTpError(Exception):
    """A check failed or the ranks cannot go on. The command exits with status 1."""


class InputError(HpuTpError, ValueError):
    """A setting, an argument or a file is wrong. The command exits with status 2."""


def name_ranks(numbers: Iterable[int]) -> str:
    """For messages: "rank 1", or "ranks 0, 2"."""
    listed = [str(number) for number in sorted(numbers)]
    return f"rank {listed[0]}" if len(listed) == 1 else f"ranks {', '.join(listed)}"
