"""Names the place in the user's program that is running: its source line and its module path."""

import functools
import threading
from collections.abc import Callable
from pathlib import Path
from weakref import WeakKeyDictionary

import torch

from hpu_tp.analysis import events as ev
from hpu_tp.hooks import stack_walker

_DECORATORS = ("contextlib.", "functools.", "typing_extensions.", "warnings.", "_py_warnings.")
_PLUMBING = ("torch.", "habana_frameworks.", "hpu_tp.", *_DECORATORS)
_OWN_PROGRAMS = ("hpu_tp.models.", "hpu_tp.checks.")
_OWN_COLLECTIVES = ("hpu_tp.collectives.",)

user_frame = stack_walker(_PLUMBING, _OWN_PROGRAMS, _OWN_COLLECTIVES)
"""The innermost frame outside torch, the bridge and hpu_tp's wrappers, and whether it calls our collectives."""


class Locations:
    """Numbers each distinct place, and announces it to `sink` the first time. Number 0 is "unknown"."""

    def __init__(self, sink: Callable[[ev.Event], None]) -> None:
        self._sink = sink
        self._numbers: dict[tuple[str, int, str, bool], ev.At] = {}
        self._running: list[str] = []
        self._paths: WeakKeyDictionary[torch.nn.Module, str] = WeakKeyDictionary()
        self._roots: WeakKeyDictionary[torch.nn.Module, str] = WeakKeyDictionary()
        self._thread = threading.get_ident()
        self.number("", 0, "", False)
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
        frame, in_hpu_tp = user_frame()
        module = self._running[-1] if self._running else ""
        return self.number(frame.f_code.co_filename, frame.f_lineno or 0, module, in_hpu_tp)

    def number(self, file: str, line: int, module: str, in_hpu_tp: bool) -> ev.At:
        place = (file, line, module, in_hpu_tp)
        if place not in self._numbers:
            self._numbers[place] = len(self._numbers)
            self._sink(ev.Location(_absolute(file), line, module, in_hpu_tp))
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
    path = str(Path(file).absolute()) if Path(file).is_file() else file
    return path.encode(errors="replace").decode()  # A file's name need not be valid Unicode, but JSON must be.
