"""Reads what a workload printed or saved, as named arrays that can be compared one by one."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hpu_tp.errors import HpuTpError, InputError

MAX_TEXT_BYTES = 64 * 2**20
# Longer integers are identifiers or checksums, which a float would round. They stay part of the text.
_NUMBER = re.compile(r"(?<![\w.])-?(?:\d+\.\d+|\d{1,15})(?:[eE][-+]?\d{1,2})?(?!\d|[a-zA-Z_]+\d|[a-fA-F]+\b)")
_DATE_OR_TIME = re.compile(r"\b(?:\d{4}-)?\d\d-\d\d[T ](?=\d\d:)|\d\d?:\d\d:\d\d(?:[.,]\d+)?")
_OWN_LOG_LINE = "hpu_tp: "


class Part(NamedTuple):
    """A tensor, or the numbers in one line of `text`."""

    name: str
    values: np.ndarray
    text: str | None = None


Output = dict[str, Part]
"""In the order of the program. The keys pair the parts of two runs."""


def parse_text(text: str, *, ordered: bool) -> Output:
    """Ranks that share a stream write in any order, so without `ordered` lines are paired by their content."""
    text = _DATE_OR_TIME.sub("", text).replace("\0", r"\x00")  # In a wording, NUL stands for a number.
    lines = [
        (_NUMBER.sub("\0", line), [float(number) for number in _NUMBER.findall(line)], index, line)
        for index, line in enumerate(text.splitlines(), start=1)
        if line.strip() and _OWN_LOG_LINE not in line
    ]
    counts: Counter[str] = Counter()
    keyed = []
    for position, (wording, numbers, index, line) in enumerate(lines if ordered else sorted(lines)):
        wording = " ".join(wording.split())  # Columns are padded to the width of their numbers.
        counts[wording] += 1
        key = f"{position if ordered else counts[wording]} {wording}"
        keyed.append((index, key, Part(f"line {index}", np.array(numbers), line.strip())))
    return {key: part for _, key, part in sorted(keyed)}


def read_file(path: Path) -> Output:
    try:
        content = _load(path)
    except InputError:
        raise
    except Exception as error:  # The loaders fail in many ways on a damaged file, down to KeyError.
        reason = str(error).partition("\n")[0]
        raise HpuTpError(f"cannot read {path} ({type(error).__name__}: {reason})") from None
    if isinstance(content, str):
        return parse_text(content, ordered=True)
    return {part.name: part for part in _parts(path.name, content)}


def _load(path: Path) -> Any:
    suffix = path.suffix.lower()
    if suffix == ".npy":
        return np.load(path, allow_pickle=False)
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


def _parts(name: str, content: Any) -> Iterator[Part]:
    if isinstance(content, Mapping | list | tuple):
        for key, item in content.items() if isinstance(content, Mapping) else enumerate(content):
            yield from _parts(f"{name}[{key!r}]", item)
    elif hasattr(content, "detach"):
        tensor = content.detach()
        narrow = tensor.is_floating_point() and tensor.itemsize < 4  # numpy has no bf16 or fp8.
        yield Part(name, (tensor.float() if narrow else tensor).numpy())
    elif (values := np.asarray(content)).dtype.kind in "biuf":
        yield Part(name, values)
    else:
        yield Part(f"{name} = {content!r}", np.zeros(0))
