"""Names the place in the user's program that is running: its source line and its module path."""

import functools
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import CodeType, FrameType
from weakref import WeakKeyDictionary

import torch

from hpu_tp.analysis import events as ev

_LIBRARIES = ("torch", "habana_frameworks", "contextlib", "functools")
_OWN_PLUMBING = ("hpu_tp.bridge", "hpu_tp.hooks", "hpu_tp.tracing", "hpu_tp.collectives", "hpu_tp.integrations")
_PLUMBING = tuple(f"{package}." for package in _LIBRARIES + _OWN_PLUMBING)
_plumbing_code: dict[CodeType, bool] = {}


def user_frame() -> FrameType:
    """The innermost frame outside torch, the bridge and hpu_tp's wrappers."""
    frame = sys._getframe(1)
    while frame.f_back is not None:
        code = frame.f_code
        if code not in _plumbing_code:
            _plumbing_code[code] = f"{frame.f_globals.get('__name__')}.".startswith(_PLUMBING)
        if not _plumbing_code[code]:
            break
        frame = frame.f_back
    return frame


class Locations:
    """Numbers each distinct place, and announces it to `sink` the first time. Number 0 is "unknown"."""

    def __init__(self, sink: Callable[[ev.Event], None]) -> None:
        self._sink = sink
        self._numbers: dict[tuple[str, int, str], ev.At] = {}
        self._running: list[str] = []
        self._paths: WeakKeyDictionary[torch.nn.Module, str] = WeakKeyDictionary()
        self._roots: WeakKeyDictionary[torch.nn.Module, str] = WeakKeyDictionary()
        self._thread = threading.get_ident()
        self._number("", 0, "")
        self._handles = [
            torch.nn.modules.module.register_module_forward_pre_hook(self._enter),
            torch.nn.modules.module.register_module_forward_hook(self._leave, always_call=True),
        ]

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    def inside_module(self) -> bool:
        return bool(self._running)

    def here(self) -> ev.At:
        frame = user_frame()
        return self._number(frame.f_code.co_filename, frame.f_lineno or 0, self._running[-1] if self._running else "")

    def _number(self, file: str, line: int, module: str) -> ev.At:
        place = (file, line, module)
        if place not in self._numbers:
            self._numbers[place] = len(self._numbers)
            self._sink(ev.Location(_absolute(file), line, module))
        return self._numbers[place]

    def _enter(self, module: torch.nn.Module, args: object) -> None:
        if threading.get_ident() != self._thread:
            return
        name = type(module).__name__
        if not self._running:
            if module not in self._roots:
                self._roots[module] = f"{name} {len(self._roots)}"
                self._paths.update({child: path or name for path, child in module.named_modules()})
            self._sink(ev.Step(self._roots[module]))
        self._running.append(self._paths.get(module, name))

    def _leave(self, module: torch.nn.Module, args: object, output: object) -> None:
        if self._running and threading.get_ident() == self._thread:
            self._running.pop()


@functools.cache
def _absolute(file: str) -> str:
    return str(Path(file).absolute()) if Path(file).is_file() else file
