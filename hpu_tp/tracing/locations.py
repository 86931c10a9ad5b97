"""Names the place in the user's program that is running: its source line and its module path."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from weakref import WeakKeyDictionary

import torch

from hpu_tp.analysis import events as ev
from hpu_tp.hooks import stack_walker

_DECORATORS = ("contextlib.", "functools.", "typing_extensions.", "warnings.", "_py_warnings.")
_PLUMBING = ("torch.", "habana_frameworks.", "hpu_tp.", *_DECORATORS)
_OWN_PROGRAMS = ("hpu_tp.models.", "hpu_tp.checks.")
_OWN_COLLECTIVES = ("hpu_tp.collectives.",)
_MODULE_CALL = torch.nn.Module._call_impl.__code__
_ANNOUNCED = "hpu_tp announced this step"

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
        """Removes the hooks on modules. After that, only `module_on_stack` finds modules and steps."""
        for handle in self._handles:
            handle.remove()
        self._running.clear()

    def inside_module(self) -> bool:
        return bool(self._running)

    def here(self) -> ev.At:
        # Autograd's thread has no frame of the user's, so the line that waits for it stands in.
        is_elsewhere = threading.get_ident() != self._thread
        frame, in_hpu_tp = user_frame(sys._current_frames().get(self._thread) if is_elsewhere else None)
        module = self._running[-1] if self._running else ""
        return self.number(frame.f_code.co_filename, frame.f_lineno or 0, module, in_hpu_tp)

    def number(self, file: str, line: int, module: str, in_hpu_tp: bool) -> ev.At:
        place = (file, line, module, in_hpu_tp)
        if place not in self._numbers:
            self._numbers[place] = len(self._numbers)
            self._sink(ev.Location(_absolute(file), line, module, in_hpu_tp))
        return self._numbers[place]

    def module_on_stack(self) -> str:
        """The innermost running one. The outermost call of a module or a compiled function is announced as a step."""
        calls = [frame for frame in _stack() if frame.f_code is _MODULE_CALL or _calls_compiled(frame)]
        if calls and _ANNOUNCED not in (variables := calls[-1].f_locals):
            variables[_ANNOUNCED] = True  # To hold the frame instead would keep its tensors alive.
            if calls[-1].f_code is _MODULE_CALL:
                self._announce(variables["self"])
            else:
                self._sink(ev.Step(f"{getattr(variables['fn'], '__name__', 'function')} compiled"))
        module = next((frame.f_locals["self"] for frame in calls if frame.f_code is _MODULE_CALL), None)
        return "" if module is None else self._path(module)

    def _announce(self, root: torch.nn.Module) -> None:
        if root not in self._roots:
            name = type(getattr(root, "_orig_mod", root)).__name__
            self._roots[root] = f"{name} {len(self._roots)}"
            for path, child in root.named_modules():
                self._paths[child] = ".".join(part for part in path.split(".") if part != "_orig_mod") or name
        self._sink(ev.Step(self._roots[root]))

    def _path(self, module: torch.nn.Module) -> str:
        return self._paths.get(module) or type(module).__name__

    def _enter(self, module: torch.nn.Module, args: object) -> None:
        if threading.get_ident() == self._thread:
            if not self._running:
                self._announce(module)
            self._running.append(self._path(module))

    def _leave(self, module: torch.nn.Module, args: object, output: object) -> None:
        if self._running and threading.get_ident() == self._thread:
            self._running.pop()


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _calls_compiled(frame: FrameType) -> bool:
    return "fn" in frame.f_code.co_freevars and frame.f_globals.get("__name__") == "torch._dynamo.eval_frame"


@functools.cache
def _absolute(file: str) -> str:
    path = str(Path(file).absolute()) if Path(file).is_file() else file
    return path.encode(errors="replace").decode()  # A file's name need not be valid Unicode, but JSON must be.
