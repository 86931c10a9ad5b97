"""With tensor, data and expert parallelism, lazy mode sizes its buffers as if every model split its tokens by rank."""

import functools
from typing import Any

from hpu_tp import bridge
from hpu_tp.integrations.vllm.hook_points import DeclinedError, find
from hpu_tp.integrations.vllm.parts import Part


class DispatchBuffers(Part):
    name = "dispatch_buffers"
    corrects_stock = True

    def before_weights(self) -> None:
        parallel = self.vllm_config.parallel_config
        if parallel.data_parallel_size == 1 or bridge.state() is bridge.State.EAGER:
            raise DeclinedError("only data parallelism in lazy mode uses them")
        experts: list[Any] = [module.moe_config for module in self.model.modules() if hasattr(module, "moe_config")]
        if not experts or any(each.is_sequence_parallel for each in experts):
            raise DeclinedError("the model gives no experts a whole batch")

        buffers = find("vllm_gaudi.v1.worker.hpu_dp_utils", "HPUDPMetadata")
        tokens = parallel.tensor_parallel_size
        for_output = getattr(buffers.make(self.vllm_config, tokens), "local_hidden_states", None)
        if for_output is None or len(for_output) == tokens:
            raise DeclinedError("the runner's buffers hold a whole batch")
        buffers.make = staticmethod(functools.partial(_for_whole_batches, buffers.make))

    def describe(self) -> str:
        return "It corrects the runner, whose buffers for the experts' output are too small."


def _for_whole_batches(make: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> Any:
    parallel = _Amended(vllm_config.parallel_config, use_sequence_parallel_moe=False)
    return make(_Amended(vllm_config, parallel_config=parallel), *args, **kwargs)


class _Amended:
    """Reads as the original does, but for a few attributes."""

    def __init__(self, original: Any, **changes: Any) -> None:
        self._original = original
        vars(self).update(changes)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)
