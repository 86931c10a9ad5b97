"""The only module that touches Intel's `habana_frameworks`. Importing it loads neither the bridge nor torch."""

import enum
import functools
import importlib
import importlib.util
import os
import sys
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import TYPE_CHECKING, Any

from hpu_tp.errors import HpuTpError, InputError
from hpu_tp.hooks import Interception, when_imported
from hpu_tp.version import installed_version

if TYPE_CHECKING:
    import torch

_PACKAGE = "habana_frameworks.torch"
_LAZY_COLLECTIVE_FLAGS = {"PT_HPU_LAZY_MODE": "1", "PT_HPU_ENABLE_LAZY_COLLECTIVES": "true"}


class State(enum.Enum):
    ABSENT = "no bridge"
    EAGER = "compile"
    LAZY = "lazy"
    LAZY_COLLECTIVES = "lazy with lazy collectives"


# The bridge loads one process group at import. The variables may have changed since.
_STATE_OF_GROUP = {"_hccl_eager_C": State.EAGER, "_hccl_C": State.LAZY, "_hccl_lazy_C": State.LAZY_COLLECTIVES}


def state() -> State:
    if _PACKAGE not in sys.modules:
        return State.ABSENT
    for group, group_state in _STATE_OF_GROUP.items():
        if f"{_PACKAGE}.distributed.{group}" in sys.modules:
            return group_state
    raise HpuTpError(
        f"{_PACKAGE} {version()} loaded none of the process groups that hpu_tp knows ({', '.join(_STATE_OF_GROUP)}): "
        f"import {_PACKAGE}.distributed.hccl first, or use a supported Gaudi release"
    )


def installed() -> bool:
    return _PACKAGE in sys.modules or importlib.util.find_spec("habana_frameworks") is not None


def require() -> None:
    if not installed():
        raise InputError("Intel's habana_frameworks is not installed: use Intel's Gaudi container, or pass --emulate")


def load() -> None:
    require()
    importlib.import_module(_PACKAGE)


def when_loaded(callback: Callable[[], None]) -> None:
    """The package itself is no sign of that: it imports torch first, and torch may call us from there."""
    when_imported(f"{_PACKAGE}.distributed.hccl", callback)


@functools.cache
def version() -> str | None:
    return installed_version("habana-torch-plugin")


def device_name() -> str | None:
    """The kind of Gaudi. Asking opens the device, so this is for ranks."""
    return _module("hpu").get_device_name() if _PACKAGE in sys.modules else None


def sums_fp16() -> bool:
    """Release 1.19 sums fp16 as fp32, and 1.24 as it is. Trusting those in between costs at most a launch."""
    return not (version() or "").startswith("1.19.")


def flag_is_on(name: str, default: bool = False) -> bool:
    """A boolean PT_HPU_* variable, read as the bridge reads it."""
    text = os.environ.get(name, "").lower()
    return text in ("1", "true") if text else default


def lazy_collective_flags() -> dict[str, str]:
    """The variables that choose lazy collectives, with the user's own values where there are any."""
    return {name: os.environ.get(name) or value for name, value in _LAZY_COLLECTIVE_FLAGS.items()}


def enable_lazy_collectives() -> None:
    """Asks for lazy mode with lazy collectives, unless the user chose otherwise. Call it before importing torch."""
    loaded = state()
    if loaded is State.ABSENT:
        os.environ.update(lazy_collective_flags())
    elif loaded is not State.LAZY_COLLECTIVES and not _user_declined(loaded):
        flags = " ".join(f"{name}={value}" for name, value in _LAZY_COLLECTIVE_FLAGS.items())
        raise HpuTpError(
            f"too late to enable lazy collectives: {_PACKAGE} is already loaded ({loaded.value}) and reads its flags "
            f"only at import. Call hpu_tp.enable_lazy_collectives() before importing it or torch, or export {flags}"
        )


def _user_declined(loaded: State) -> bool:
    if loaded is State.EAGER:
        return os.environ.get("PT_HPU_LAZY_MODE") == "0"
    return os.environ.get("PT_HPU_ENABLE_LAZY_COLLECTIVES", "").lower() in ("0", "false")


def mark_step() -> None:
    package = sys.modules.get(_PACKAGE)
    if package is not None:
        package.core.mark_step()


def synchronize() -> None:
    if _PACKAGE in sys.modules:
        _module("hpu").synchronize()


def is_view(tensor: "torch.Tensor") -> bool:
    """Whether the lazy bridge treats `tensor` as a view. torch's own answer is always no under inference_mode."""
    return bool(sys.modules[_PACKAGE]._hpu_C.get_view_hash(tensor))


def graphs_module() -> Any:
    """`torch.hpu` has it as an attribute only in lazy mode."""
    return _module("hpu.graphs")


def wrap_in_hpu_graph(module: "torch.nn.Module", **options: Any) -> "torch.nn.Module":
    protect_captures()
    return graphs_module().wrap_in_hpu_graph(module, **options)


def input_hash(inputs: object) -> int:
    """The key under which `wrap_in_hpu_graph` looks for a graph."""
    return graphs_module().input_hash(inputs)


class WalkedInputs(list[Any]):
    """An argument for a wrapped module that brings its own `input_hash`, and the tensors in it in their order."""

    def __init__(self, items: list[Any], key: int, tensors: tuple["torch.Tensor", ...]) -> None:
        super().__init__(items)
        self.key = key
        self.tensors = tensors


@functools.cache
def accept_walked_inputs() -> bool:
    """Has `wrap_in_hpu_graph` take the word of WalkedInputs, if this bridge allows it. If not, they are plain lists."""
    graphs = graphs_module()
    hash_of = getattr(graphs, "input_hash", None)
    tensors_of = getattr(graphs, "get_user_input_tensor_list", None)
    if hash_of is None or tensors_of is None:
        return False

    def hash_unless_walked(inputs: Any) -> int:
        return inputs.key if type(inputs) is WalkedInputs else hash_of(inputs)

    def tensors_unless_walked(inputs: Any, tlist: tuple[Any, ...]) -> tuple[Any, ...]:
        return tlist + inputs.tensors if type(inputs) is WalkedInputs else tensors_of(inputs, tlist)

    graphs.input_hash = hash_unless_walked
    graphs.get_user_input_tensor_list = tensors_unless_walked
    if _reaches_nested_inputs(hash_of, tensors_of):
        return True
    graphs.input_hash = hash_of
    graphs.get_user_input_tensor_list = tensors_of
    return False


def _reaches_nested_inputs(hash_of: Callable[..., int], tensors_of: Callable[..., Any]) -> bool:
    """Whether the bridge's two walks come back through their own names, where ours now stand."""
    marker: Any = object()
    one, other = ([WalkedInputs([item], key=7, tensors=(marker,))] for item in (1, 2))
    try:
        return hash_of(one) == hash_of(other) and tensors_of(one, ()) == (marker,)
    except TypeError:  # They take other arguments.
        return False


def launches() -> int:
    """The graphs launched so far, replays included. It waits for the device, so it is not for serving."""
    synchronize()
    metric = _module("hpu.metrics").metric_global("recipe_cache")
    if metric is None:
        raise HpuTpError(
            f"launches are not being counted: set PT_HPU_ENABLE_CACHE_METRICS=1 before importing {_PACKAGE}"
        )
    stats = dict(metric.stats())
    return stats["TotalHit"] + stats["TotalMiss"]


def compilations() -> int:
    return dict(_module("hpu.metrics").metric_global("graph_compilation").stats())["TotalNumber"]


def _module(name: str) -> Any:
    return importlib.import_module(f"{_PACKAGE}.{name}")


GraphListener = Callable[[str, Any], None]
_GRAPH_METHODS = {
    "capture_begin": "capture_begin",
    "capture_end": "capture_end",
    "replay": "replay",
    "replayV2": "replay",
    "replayV3": "replay",
    "replay_with_inputs": "replay",  # Later releases only.
}


def intercept_graphs(listener: GraphListener) -> AbstractContextManager[None]:
    """Calls `listener(action, graph)` before each "capture_begin", "capture_end" and "replay" of an HPU graph.

    The bridge's `is_current_stream_capturing` is no substitute: it is false inside `wrap_in_hpu_graph`.
    """
    return _graphs.listening(listener)


def protect_captures(listener: GraphListener = lambda action, graph: None) -> None:
    """From now on, an HPU graph that dies during a capture is freed only after it. `listener` listens for as long.

    Freeing any graph ends the capture in progress, and the garbage collector may free a dropped model's at any time.
    """
    if _PACKAGE in sys.modules and listener not in _graphs.listeners:
        _for_good.enter_context(intercept_graphs(listener))


class _OpenCapture:
    """The device's capture in progress. It is known while graphs are intercepted, as after `protect_captures`."""

    def __init__(self) -> None:
        self.is_dry_run = False
        # Weak, because the bridge's wrapper never ends a capture that raised: only freeing its graph does.
        self.begun: weakref.ref[Any] | None = None
        self._postponed: list[Callable[[], None]] = []

    def graph(self) -> Any:
        return None if self.begun is None else self.begun()

    def begin(self, begin: Callable[..., None], graph: Any, *args: Any, **kwargs: Any) -> None:
        before = self.begun, self.is_dry_run
        self.begun = weakref.ref(graph)
        self.is_dry_run = bool(args[0] if args else kwargs.get("dry_run"))
        try:
            begin(graph, *args, **kwargs)
        except BaseException:
            self.begun, self.is_dry_run = before
            raise

    def end(self, end: Callable[..., None], graph: Any) -> None:
        try:
            end(graph)
        finally:
            if self.graph() in (None, graph):
                self.begun = None
                while self._postponed:
                    self._postponed.pop()()

    def free(self, free: Callable[[Any], None], graph: Any) -> None:
        if self.graph() in (None, graph):
            self.end(free, graph)
        else:
            self._postponed.append(functools.partial(free, graph))


def _patch_graphs() -> None:
    followers: dict[str, Any] = {"capture_begin": capture.begin, "capture_end": capture.end, "__del__": capture.free}

    def announcing(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        action = _GRAPH_METHODS.get(name)
        run = functools.partial(followers[name], method) if name in followers else method

        @functools.wraps(method)
        def announced(graph: Any, *args: Any, **kwargs: Any) -> Any:
            if action:
                for listener in tuple(_graphs.listeners):
                    listener(action, graph)
            return run(graph, *args, **kwargs)

        return announced

    graph_class = graphs_module().HPUGraph
    for name in {*_GRAPH_METHODS, *followers} & vars(graph_class).keys():
        _graphs.patch(graph_class, name, functools.partial(announcing, name))


def intercept_marks(listener: Callable[[str], None]) -> AbstractContextManager[None]:
    """Calls `listener(cause)` before each call into the bridge that breaks the graph. Not for serving.

    The cause is "mark_step", "synchronize", "event" or "stream".
    """
    return _marks.listening(listener)


def _patch_marks() -> None:
    hpu = _module("hpu")

    def tell(cause: str, listener: Callable[[str], None], *args: Any, **kwargs: Any) -> None:
        if cause != "stream" or args[0] not in (None, hpu.current_stream()):
            listener(cause)

    watched = {
        "mark_step": (_module("core").mark_step, "mark_step"),
        "synchronize": (hpu.synchronize, "synchronize"),
        "set_stream": (hpu.set_stream, "stream"),
    }
    # Programs and the bridge itself bind these functions under their own names, so find every binding.
    for module in list(sys.modules.values()):
        names = getattr(module, "__dict__", {})
        for name in names.keys() & watched.keys():
            function, cause = watched[name]
            if names[name] is function:
                _marks.announce(module, name, functools.partial(tell, cause))
    _marks.announce(hpu.Event, "record", functools.partial(tell, "event"))


capture = _OpenCapture()
_for_good = ExitStack()
_graphs: Interception[GraphListener] = Interception(lambda: when_loaded(_patch_graphs))
_marks: Interception[Callable[[str], None]] = Interception(lambda: when_loaded(_patch_marks))
