"""Runs a block of the loaded model by itself, to see what it does, and leaves no trace of that run."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, TypeVar
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hpu_tp.collectives.stock import Stock
from hpu_tp.integrations.vllm.hook_points import DeclinedError, find

Result = TypeVar("Result")
Summed = Literal["once", "never", "twice", "otherwise"]
_SUM_TOLERANCE = 0.05  # Sums in bf16 over eight ranks err by about 1%, and a wrong count by 50% or more.


def tensor_parallel_group() -> Any:
    return find("vllm.distributed", "get_tp_group")()


@contextlib.contextmanager
def undisturbed(block: nn.Module) -> Iterator[None]:
    """Inside, Intel Neural Compressor and LoRA do not notice that the block runs."""
    with contextlib.ExitStack() as undo, torch.inference_mode():
        for module in block.modules():
            for owner, name, stand_in in _stand_ins(module):
                undo.enter_context(patch.object(owner, name, stand_in))
        yield


def _stand_ins(module: Any) -> Iterator[tuple[Any, str, Any]]:
    # An adapter needs the state of a batch.
    if hasattr(module, "base_layer"):
        yield module, "forward", module.base_layer.forward
    # A calibration would record our inputs as real ones.
    mode = getattr(getattr(module, "quantization_mode", None), "name", None)
    if mode in ("MEASURE", "SHAPE") and module._mod_extra_config is not None:
        yield module._mod_extra_config, "inputs", []
        yield module._mod_extra_config, "outputs", []
    # An eager op marks a scale on the host as a wrapped number for good, and compiled code then fails on it.
    for name in getattr(module, "scale_members", ()):
        scale = vars(module).get(name)
        if isinstance(scale, list):
            yield module, name, [_copy_if_on_host(each) for each in scale]
        elif scale is not None:
            yield module, name, _copy_if_on_host(scale)


def _copy_if_on_host(scale: Any) -> Any:
    return scale.clone() if isinstance(scale, Tensor) and scale.is_cpu else scale


@contextlib.contextmanager
def plain_collectives() -> Iterator[None]:
    """A probe is no part of a step, so no plan should have to know its collectives."""
    group = tensor_parallel_group()
    stock = Stock(group.device_group)
    with patch.object(group, "all_reduce", stock.all_reduce), patch.object(group, "all_gather", stock.all_gather):
        yield


def forward_context(vllm_config: Any, tokens: int) -> contextlib.AbstractContextManager[None]:
    """That of a step with no attention metadata, in which all replicas have the same number of tokens."""
    enter = find("vllm.forward_context", "set_forward_context")
    replicas = vllm_config.parallel_config.data_parallel_size
    if replicas == 1:
        return enter(None, vllm_config)
    counts = torch.full((replicas,), tokens, dtype=torch.int32, device="cpu")
    return enter(None, vllm_config, num_tokens=tokens, num_tokens_across_dp=counts)


def on_each_rank(observe: Callable[[], Result], group: Any) -> list[Result]:
    """Every rank gets all results, so all draw the same conclusion. If `observe` fails on any, all decline."""
    result = None
    failure = None
    try:
        result = observe()
    except DeclinedError as error:
        failure = str(error)
    except Exception as error:
        failure = f"it cannot be run by itself ({first_line(error)})"
    outcomes: list[Any] = [(result, failure)] * group.world_size
    if group.world_size > 1:
        dist.all_gather_object(outcomes, (result, failure), group=group.cpu_group)
    for _, failure in outcomes:
        if failure:
            raise DeclinedError(failure)
    return [result for result, _ in outcomes]


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".strip().splitlines()[0]


def in_its_layout(run: Callable[[tuple[int, ...]], Result], batch: int, length: int) -> Result:
    """Calls `run` with the leading sizes of an input. vllm-gaudi's models take two, and some of vLLM's only one."""
    try:
        return run((batch, length))
    except (ValueError, AssertionError):
        return run((batch * length,))


def noise(*shape: int, seed: int = 0) -> Tensor:
    """On the host, and without touching the generator that sampling uses."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")


def rows_on_host(x: Tensor) -> Tensor:
    return x.cpu().float().reshape(-1, x.shape[-1])


def is_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Row by row, in proportion to the row's length."""
    if actual.shape != expected.shape:
        return False
    return bool(((actual - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1)).all())


def how_summed(shares: Sequence[Tensor], outputs: Sequence[Tensor]) -> Summed:
    """Takes each rank's share of a block's result, and what the block returned on that rank."""
    total = torch.stack(list(shares)).sum(dim=0)
    if not total.isfinite().all() or not total.any():
        raise DeclinedError("its weights give no output to check")
    matches = functools.partial(is_close, tolerance=_SUM_TOLERANCE)
    if all(matches(output, total) for output in outputs):
        return "once"
    if all(map(matches, outputs, shares)):
        return "never"
    if all(matches(output, total * tensor_parallel_group().world_size) for output in outputs):
        return "twice"
    return "otherwise"
