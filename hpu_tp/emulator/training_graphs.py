"""HPU graphs for training: one graph for the forward pass and one for the backward pass."""

import collections
import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from hpu_tp.emulator import graphs, streams

Tensors = tuple[torch.Tensor, ...]


def make_graphed_callables(
    callables: Any,
    sample_args: Any,
    warmups: int = 0,
    allow_unused_input: bool = False,
    asynchronous: bool = False,
    disable_tensor_cache: bool = False,
    dry_run: bool = False,
) -> Any:
    options = (warmups, allow_unused_input, asynchronous, disable_tensor_cache, dry_run)
    if isinstance(callables, tuple):
        pairs = zip(callables, sample_args, strict=True)
        return tuple(make_graphed_callables(each, args, *options) for each, args in pairs)
    for _ in range(warmups):
        callables(*sample_args)
    is_module = isinstance(callables, torch.nn.Module)
    parameters = tuple(callables.parameters()) if is_module else ()
    graphed = _graphed(callables, sample_args, parameters, allow_unused_input, disable_tensor_cache, dry_run)
    if not is_module:
        return graphed
    plain, training = callables.forward, callables.training
    callables.forward = lambda *args: (graphed if callables.training == training else plain)(*args)
    return callables


def _graphed(
    function: Callable[..., Any], args: Tensors, parameters: Tensors, unused: bool, patches: bool, dry_run: bool
) -> Callable[..., Any]:
    def capture(inputs: Sequence[torch.Tensor], run: Callable[[], Any]) -> tuple[graphs.HPUGraph, Any]:
        captured = graphs.HPUGraph()
        with graphs.graph(captured, streams.default_stream(), dry_run or patches):
            captured.mark_user_inputs(inputs if patches else ())
            return captured, run()

    def replay(captured: graphs.HPUGraph, statics: Sequence[torch.Tensor], given: Sequence[torch.Tensor]) -> None:
        for position in sorted(set(range(len(statics))) - captured.get_user_input_match_indices()):
            statics[position].copy_(given[position])
        captured.replayV3(given)

    forward_graph, returned = capture(args, lambda: function(*args))
    outputs = (returned,) if isinstance(returned, torch.Tensor) else tuple(returned)
    losses = [output for output in outputs if output.requires_grad]
    seeds = [torch.empty_like(loss) for loss in losses]
    trained = [tensor for tensor in (*args, *parameters) if tensor.requires_grad]
    backward_graph, gradients = capture(
        [*seeds, *args], lambda: torch.autograd.grad(losses, trained, seeds, materialize_grads=unused)
    )

    class Replay(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *given: torch.Tensor) -> Tensors:
            ctx.args = given[: len(args)]
            replay(forward_graph, args, ctx.args)
            return tuple(output.detach() for output in outputs)

        @staticmethod
        def backward(ctx: Any, *given: torch.Tensor) -> Any:
            wanted = [grad for grad, output in zip(given, outputs, strict=True) if output.requires_grad]
            replay(backward_graph, seeds, [*wanted, *ctx.args])
            results = (gradient.detach() for gradient in gradients)
            return tuple(next(results) if tensor.requires_grad else None for tensor in (*args, *parameters))

    def graphed(*given: torch.Tensor) -> Any:
        results = Replay.apply(*given, *parameters)
        return results[0] if isinstance(returned, torch.Tensor) else results

    return graphed


@dataclass(frozen=True)
class _Packed:
    position: int

    def __repr__(self) -> str:
        return f"#{self.position}"


class TensorPacker:
    """Takes the tensors out of a nested value, and puts others in their places."""

    def __init__(self, is_out_pack: bool = False, verbose: bool = False) -> None:
        pass

    def pack(self, outs: Any) -> tuple[Tensors, Any]:
        tensors: list[torch.Tensor] = []

        def take(tensor: torch.Tensor) -> _Packed:
            tensors.append(tensor)
            return _Packed(len(tensors) - 1)

        metadata = tree_map_only(torch.Tensor, take, outs)
        return tuple(tensors), metadata

    def unpack(self, tensors: Sequence[torch.Tensor], metadata: Any) -> Any:
        return tree_map_only(_Packed, lambda packed: tensors[packed.position], metadata)


class ModuleCacher:
    """Graphs a module's training steps, one pair of graphs for each signature of its inputs."""

    def __init__(self, max_graphs: int = 10) -> None:
        self.max_graphs = max_graphs
        self.model_dict: dict[int, Callable[..., Any]] = {}
        self._seen: collections.Counter[int] = collections.Counter()
        self._iteration, self._is_counting, self._is_tracing = 0, False, False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "model_dict": {}}

    def __call__(
        self,
        model: Any,
        use_lfu: bool = False,
        inplace: bool = True,
        allow_unused_input: bool = False,
        asynchronous: bool = False,
        have_grad_accumulation: bool = False,
        log_frequency: int = 100,
        verbose: bool = False,
        disable_tensor_cache: bool = False,
        dry_run: bool = False,
    ) -> Any:
        self.model = model = model if inplace else copy.copy(model)
        self._use_lfu, self._accumulates = use_lfu, have_grad_accumulation
        self._options = (allow_unused_input, disable_tensor_cache, dry_run)
        model.orig_forward = functools.partial(type(model).forward, model)  # A bound method would not unpickle.
        for name in ("forward", "set_iteration_count", "capture_start", "capture_end", "is_hpugraph_tracing"):
            setattr(model, name, getattr(self, name))
        return model

    def set_iteration_count(self, iter_num: int) -> None:
        self._iteration = iter_num

    def capture_start(self) -> None:
        """With `use_lfu`, the signatures that are commonest between this and `capture_end` get the graphs."""
        self._seen.clear()
        self._is_counting = self._use_lfu

    def capture_end(self) -> None:
        self._is_counting = False

    def is_hpugraph_tracing(self) -> bool:
        return self._is_tracing

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        key = graphs.input_hash((args, kwargs, self._accumulates and self._iteration == 0))
        if self._is_counting:
            self._seen[key] += 1
        elif self.model.training and torch.is_grad_enabled():
            tensors, metadata = TensorPacker().pack((args, kwargs))
            is_common = key in dict(self._seen.most_common(self.max_graphs))
            if key not in self.model_dict and (is_common if self._use_lfu else len(self.model_dict) < self.max_graphs):
                self.model_dict[key] = self._capture(tensors, metadata)
            if key in self.model_dict:
                return self.model_dict[key](*tensors)
        return self.model.orig_forward(*args, **kwargs)

    def _capture(self, tensors: Tensors, metadata: Any) -> Callable[..., Any]:
        packer, returned = TensorPacker(), []

        def flat_forward(*given: torch.Tensor) -> Tensors:
            args, kwargs = packer.unpack(given, metadata)
            outputs, structure = packer.pack(self.model.orig_forward(*args, **kwargs))
            returned.append(structure)
            return outputs

        self._is_tracing = True
        graphed = _graphed(flat_forward, tensors, tuple(self.model.parameters()), *self._options)
        self._is_tracing = False
        return lambda *given: packer.unpack(graphed(*given), returned[0])
