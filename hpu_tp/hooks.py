"""Ways to get between a program and the libraries it calls."""

import contextlib
import functools
import importlib.abc
import importlib.util
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any, Generic, TypeVar

Listener = TypeVar("Listener")
Result = TypeVar("Result")


class Interception(Generic[Listener]):
    """Patches that stay in place while anyone listens. Listeners may leave in any order."""

    def __init__(self, install: Callable[[], None]) -> None:
        self.listeners: list[Listener] = []
        self._install = install
        self._originals: dict[tuple[Any, str], Any] = {}
        self._wrappers: weakref.WeakSet[Any] = weakref.WeakSet()

    def patch(self, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
        # A module that was imported after the patch may already hold one of our wrappers.
        if self.listeners and (owner, name) not in self._originals and vars(owner)[name] not in self._wrappers:
            self._originals[owner, name] = vars(owner)[name]
            wrapper = wrap(getattr(owner, name))
            self._wrappers.add(wrapper)
            setattr(owner, name, wrapper)

    def announce(self, owner: Any, name: str, tell: Callable[..., None]) -> None:
        """Patches a function so that `tell(listener, *args, **kwargs)` comes before each call of it."""

        def announcing(function: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(function)
            def announced(*args: Any, **kwargs: Any) -> Any:
                for listener in tuple(self.listeners):
                    tell(listener, *args, **kwargs)
                return function(*args, **kwargs)

            return announced

        self.patch(owner, name, announcing)

    @contextlib.contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        self.listeners.append(listener)
        try:
            self._install()
            yield
        finally:
            self.listeners.remove(listener)
            if not self.listeners:
                self._restore()

    def _restore(self) -> None:
        for owner, name in list(self._originals):
            # Under another library's wrapper ours stays, idle, and serves again when somebody listens.
            if vars(owner)[name] in self._wrappers:
                setattr(owner, name, self._originals.pop((owner, name)))


def through(listeners: Iterable[Callable[..., Any]], run: Callable[[], Result], *details: Any) -> Result:
    """Calls `run` inside all listeners. Each is called as `listener(*details, run)`, and must return `run()`."""
    for listener in listeners:
        run = functools.partial(listener, *details, run)
    return run()


exchange_listeners: list[Callable[[str, Any, Callable[[], Any]], Any]] = []


def announce_exchange(kind: str, group: Any, run: Callable[[], Result]) -> Result:
    """Runs an exchange among a group's ranks that may bypass the process group, where no interception would see it."""
    return through(exchange_listeners, run, kind, group)


def stack_walker(
    plumbing: tuple[str, ...], programs: tuple[str, ...] = (), noted: tuple[str, ...] = ()
) -> Callable[..., tuple[FrameType, bool]]:
    """A function that finds the innermost frame outside `plumbing`, and says whether it passed a `noted` one.

    It starts at the frame that it is given, or else at its caller's.
    Each argument lists packages and modules, as in "torch.". `programs` are exceptions within `plumbing`.
    """

    @functools.cache
    def role(module: str | None) -> str:
        name = f"{module}."
        if name.startswith(noted):
            return "noted"
        return "plumbing" if name.startswith(plumbing) and not name.startswith(programs) else "program"

    def walk(frame: FrameType | None = None) -> tuple[FrameType, bool]:
        frame = frame or sys._getframe(1)
        passed_noted = False
        while frame.f_back is not None:
            found = role(frame.f_globals.get("__name__"))
            if found == "program":
                break
            passed_noted = passed_noted or found == "noted"
            frame = frame.f_back
        return frame, passed_noted

    return walk


def when_imported(name: str, callback: Callable[[], None]) -> None:
    """Calls `callback` once the module has been imported: now, or else when the program imports it."""
    if name in sys.modules:
        callback()
        return
    for finder in sys.meta_path:
        if isinstance(finder, _AfterImport) and finder.name == name:
            if callback not in finder.callbacks:
                finder.callbacks.append(callback)
            return
    sys.meta_path.insert(0, _AfterImport(name, [callback]))


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, callbacks: list[Callable[[], None]]) -> None:
        self.name = name
        self.callbacks = callbacks
        self._searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self.name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_then_call(module: ModuleType) -> None:
                execute(module)
                if self in sys.meta_path:
                    sys.meta_path.remove(self)
                    for callback in self.callbacks:
                        callback()

            spec.loader.exec_module = execute_then_call  # type: ignore[method-assign]
        return spec
