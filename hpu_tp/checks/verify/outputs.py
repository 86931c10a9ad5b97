"""Reads what a workload printed or saved, as named arrays that can be compared one by one."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hpu_tp.errors import InputError

MAX_TEXT_BYTES = 64 * 2**20
# Longer integers are identifiers or checksums, which a float would round. They stay part of the text.
_NUMBER = re.compile(r"(?<![\w.])-?(?:\d+\.\d+|\d{1,15})(?:[eE][-+]?\d{1,2})?(?!\d|[a-zA-Z_]+\d|[a-fA-F]+\b)")
_DATE_OR_TIME = re.compile(r"\b(?:\d{4}-)?\d\d-\d\d[T ](?=\d\d:)|\d\d?:\d\d:\d\d(?:[.,]\d+)?")
_OWN_LOG_LINE = re.compile(r"hpu_tp(?::| replays| keeps the guards of) ")


class Piece(NamedTuple):
    """A tensor, or the numbers in one line of `text`."""

    name: str
    values: np.ndarray
    text: str | None = None

    @property
    def is_own_log(self) -> bool:
        """hpu_tp's log lines differ between the modes."""
        return bool(_OWN_LOG_LINE.search(self.text or ""))

    @property
    def has_clock_time(self) -> bool:
        return bool(_DATE_OR_TIME.search(self.text or ""))


Output = dict[str, Piece]
"""In the order of the program. The keys pair the parts of two runs."""


def parse_text(text: str, *, ordered: bool) -> Output:
    """Ranks that share a stream write in any order, so without `ordered` lines are paired by their content."""
    lines = []
    for index, line in enumerate(text.splitlines(), start=1):
        timeless = _DATE_OR_TIME.sub("", line).replace("\0", r"\x00")  # In a wording, NUL stands for a number.
        wording = " ".join(_NUMBER.sub("\0", timeless).split())  # Columns are padded to the width of their numbers.
        if line.strip():
            lines.append((wording, [float(number) for number in _NUMBER.findall(timeless)], index, line.strip()))
    counts: Counter[str | bool] = Counter()
    keyed = []
    for wording, numbers, index, line in lines if ordered else sorted(lines):
        part = Piece(f"line {index}", np.array(numbers), line)
        counts[kind := part.is_own_log if ordered else wording] += 1
        keyed.append((index, f"{counts[kind]} {wording}", part))
    return {key: part for _, key, part in sorted(keyed)}


def read_file(path: Path) -> Output | str:
    """Its content, or why it is damaged."""
    try:
        content = _load(path)
    except InputError:
        raise
    except Exception as error:  # The loaders fail in many ways on a damaged file, down to KeyError.
        reason = str(error).partition("\n")[0]
        return f"cannot read {path} ({type(error).__name__}: {reason})"
    if isinstance(content, str):
        return parse_text(content, ordered=True)
    return {part.name: part for part in _parts(path.name, content)}


def _load(path: Path) -> Any:
    suffix = path.suffix.lower()
    if suffix == ".npy":
        saved: list[np.ndarray] = []
        with path.open("rb") as file:
            while not saved or file.peek(1):  # A program may save one array after another.
                saved.append(np.load(file, allow_pickle=False))
        return saved if len(saved) > 1 else saved[0]
    if suffix == ".npz":
        with np.load(path, allow_pickle=False) as arrays:
            return dict(arrays)
    if suffix == ".safetensors":
        from safetensors.torch import load_file

        return load_file(path)
    if suffix in (".pt", ".pth"):
        import torch

        return torch.load(path, map_location="cpu", weights_only=True)
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_TEXT_BYTES >> 20} MiB: save it as .npy or .safetensors")
    return path.read_bytes().decode(errors="backslashreplace")


def _parts(name: str, content: Any) -> Iterator[Piece]:
    if isinstance(content, Mapping | list | tuple):
        for key, item in content.items() if isinstance(content, Mapping) else enumerate(content):
            yield from _parts(f"{name}[{key!r}]", item)
    elif hasattr(content, "detach"):
        tensor = content.detach()
        narrow = tensor.is_floating_point() and tensor.itemsize < 4  # numpy has no bf16 or fp8.
        yield from _parts(name, (tensor.float() if narrow else tensor).numpy(force=True))
    elif (values := np.asarray(content)).dtype.kind in "biuf":
        yield Piece(name, values)
    elif values.dtype.kind == "c":
        yield Piece(name, np.stack([values.real, values.imag]))
    else:
        yield Piece(f"{name} = {values.tolist()!r}", np.zeros(0))  # An array's own repr leaves its middle out.
