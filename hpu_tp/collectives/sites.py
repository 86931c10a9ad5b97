"""Names the site of each collective, and identifies the code and the model that it belongs to."""

import contextlib
import dataclasses
import functools
import hashlib
import sys
import threading
from pathlib import Path, PurePath
from types import CodeType, FrameType
from typing import Any

import torch

from hpu_tp.hooks import stack_walker
from hpu_tp.plans import gate
from hpu_tp.plans.fit import NO_GRAPH, ModelIdentity, SiteCall

# Saved plans hold the names and digests that this leads to.
_PLUMBING = (
    *("torch.", "habana_frameworks.", "hpu_tp.", "abc.", "contextlib.", "functools.", "typing."),
    *("vllm.distributed.", "vllm_gaudi.distributed.", "sglang.srt.distributed."),
)
_OWN_PROGRAMS = ("hpu_tp.models.", "hpu_tp.checks.")
_program_frame = stack_walker(_PLUMBING, _OWN_PROGRAMS)


class _OpenStep(threading.local):
    opener: FrameType | None = None
    turns: dict[str, int]


_step = _OpenStep()


def enter_step(opener: FrameType) -> None:
    """For the outermost step. A site's callers are traced back to `opener`, the frame that began it."""
    _step.opener = opener
    _step.turns = {}


def leave_step() -> None:
    _step.opener = None


def current_call(x: torch.Tensor, producer: str = "") -> SiteCall:
    """`model.py:57#3` is the step's third collective from that line. Outside a step, the line is one site."""
    frames = _frames_in_step(sys._getframe(1))
    lines = [(_file_source(each.f_code.co_filename) or _code_source(each.f_code), each.f_lineno) for each in frames]
    site, callers, sources = _described(tuple(lines))
    if _step.opener is not None:
        _step.turns[site] = _step.turns.get(site, 0) + 1
        site = f"{site}#{_step.turns[site]}"
    dtype = str(x.dtype).removeprefix("torch.")
    return SiteCall(site, callers, sources, dtype, tuple(x.shape), producer or NO_GRAPH)


def _frames_in_step(innermost: FrameType) -> list[FrameType]:
    """The program's frames, from the collective outwards to the one that began the step."""
    outside = None
    if _step.opener is not None and _step.opener.f_back is not None:
        outside, _ = _program_frame(_step.opener.f_back)
    frame, _ = _program_frame(innermost)
    frames = [frame]
    while frame is not outside and frame.f_code.co_name != "<module>" and frame.f_back is not None:
        frame, _ = _program_frame(frame.f_back)
        if frame is not outside:
            frames.append(frame)
    return frames


def note_model(model: torch.nn.Module) -> None:
    """Plans are bound to its class, its structure and its code. The values of its weights do not count."""
    parts = []
    for name, module in model.named_modules():
        # Inference code may hold its weights in dataclasses. Bare tensors are left out: caches vary with the batch.
        records = [value for value in vars(module).values() if dataclasses.is_dataclass(value)]
        held = [value for record in records for value in _readable_fields(record)]
        weights = [x for x in (*module.parameters(recurse=False), *held) if isinstance(x, torch.Tensor)]
        shapes = [(tuple(x.shape), x.dtype) for x in weights if not torch.nn.parameter.is_lazy(x)]
        parts.append((name, type(module).__name__, shapes))
    homes = {base.__module__ for module in model.modules() for base in type(module).__mro__}
    homes = {home for home in homes if home.startswith(_OWN_PROGRAMS) or not f"{home}.".startswith(_PLUMBING)}
    files = [getattr(sys.modules.get(home), "__file__", None) for home in homes]
    sources = sorted({source for file in files if file and (source := _file_source(file))})
    identity = ModelIdentity(f"{type(model).__name__} {_digest(parts)}", tuple(sources))
    if identity not in gate.models:
        gate.models.append(identity)


def _readable_fields(record: Any) -> list[Any]:
    values = []
    for field in dataclasses.fields(record):
        # It may be unset. And transformers raises for a setting that differs by layer, such as Gemma 4's head_dim.
        with contextlib.suppress(Exception):
            values.append(getattr(record, field.name))
    return values


@functools.cache
def _described(lines: tuple[tuple[str, int], ...]) -> tuple[str, str, tuple[str, ...]]:
    source, number = lines[0]
    sources = tuple(dict.fromkeys(each for each, _ in lines))
    return f"{source.rpartition(' ')[0]}:{number}", _digest(lines), sources


@functools.cache
def _file_source(path: str) -> str | None:
    """The file's name and a digest of its lines. Its folder and its line ends may differ between hosts."""
    try:
        return _source(path, Path(path).read_bytes().splitlines())
    except OSError:
        return None


def _code_source(code: CodeType) -> str:
    """For code that has no file, such as that of `python -c`."""
    constants = [constant for constant in code.co_consts if not isinstance(constant, CodeType)]
    return _source(code.co_filename, (code.co_code, code.co_names, constants))


def _source(path: str, content: object) -> str:
    name = PurePath(path).name.encode(errors="replace").decode()  # It need not be valid Unicode, but JSON must be.
    return f"{name} {_digest(content)}"


def _digest(content: object) -> str:
    return hashlib.sha256(repr(content).encode()).hexdigest()[:12]
