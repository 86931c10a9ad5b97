"""vllm-gaudi's data-parallel MoE, with one launch for its three gathers and one for its combine.

Its MoE methods gather the tokens, the expert ids and the weights in three calls of `dispatch_tensor`, and use none of
the results before the third. So only that one, which is the call after the integers, has to wait.
"""

import sys
from typing import Any

import torch.distributed as dist
from torch import Tensor

from hpu_tp import bridge, kinds
from hpu_tp.collectives.communicator import Communicator
from hpu_tp.integrations.vllm.communicator import HpuTpCommunicator
from hpu_tp.integrations.vllm.hook_points import DeclinedError, find, require_parameters
from hpu_tp.integrations.vllm.parts import Part

_UTILITIES = "vllm_gaudi.v1.worker.hpu_dp_utils"
_CALLERS = "vllm_gaudi.ops."


class _Dispatch:
    def __init__(self) -> None:
        self._unfinished: list[dist.Work] = []
        self._follows_ids = False

    def __call__(self, input: Tensor, output: Tensor | None = None, is_sequence_parallel: bool = False) -> Tensor:
        comm = _communicator(is_sequence_parallel)
        if output is None:
            output = input.new_empty((comm.size * input.shape[0], *input.shape[1:]))
        operands = comm.operands
        operand = operands.isolated(input) if self._unfinished else operands.readable([input], kinds.ALL_GATHER)[0]
        # Should a release use a result sooner, the bridge itself ends the launch there.
        self._unfinished.append(comm.transport.start_all_gather(output, operand))
        if self._follows_ids:
            self.finish()
        else:
            self._follows_ids = not input.is_floating_point()
        return output

    def finish(self) -> None:
        self._follows_ids = False
        while self._unfinished:
            self._unfinished.pop(0).wait()


class GroupedDispatch(Part):
    name = "grouped_dispatch"

    def before_weights(self) -> None:
        """Building the model has imported its MoE methods."""
        if self.vllm_config.parallel_config.data_parallel_size == 1:
            raise DeclinedError("only data parallelism dispatches tokens to experts")
        if _UTILITIES not in sys.modules or bridge.state() is not bridge.State.LAZY_COLLECTIVES:
            raise DeclinedError("it saves launches only in vllm-gaudi's lazy mode")
        if not _take_over():
            raise DeclinedError("no MoE layer dispatches its tokens through hpu_tp")

    def describe(self) -> str:
        return "Where vllm-gaudi dispatches tokens to experts, its three gathers share a launch."


def _take_over() -> bool:
    stock_dispatch = find(_UTILITIES, "dispatch_tensor")
    callers = [
        module
        for name, module in list(sys.modules.items())
        if name.startswith(_CALLERS) and getattr(module, "dispatch_tensor", None) is stock_dispatch
    ]
    experts = getattr(find("vllm.distributed.parallel_state", "_EP"), "device_communicator", None)
    if not callers or not isinstance(experts, HpuTpCommunicator):
        return False
    require_parameters(stock_dispatch, "input", "output", "is_sequence_parallel")
    require_parameters(experts.combine, "hidden_states", "is_sequence_parallel")  # type: ignore[attr-defined]
    step_buffers, dispatch = find(_UTILITIES, "get_hpu_dp_metadata"), _Dispatch()

    def combine(hidden_states: Tensor, is_sequence_parallel: bool = False) -> Tensor:
        dispatch.finish()
        comm = _communicator(is_sequence_parallel)
        if not comm.sums.is_native(hidden_states):
            return comm.reduce_scatter(hidden_states)
        if (buffers := step_buffers()) is not None:
            share = buffers.local_hidden_states
        else:
            share = hidden_states.new_empty((len(hidden_states) // comm.size, hidden_states.shape[-1]))
        comm.transport.reduce_scatter(share, comm.operands.readable([hidden_states], kinds.REDUCE_SCATTER)[0])
        return share

    vars(experts)["combine"] = combine
    # Not in the utilities themselves: there the tokens are gathered alone, from inside the experts' kernel.
    for module in callers:
        vars(module)["dispatch_tensor"] = dispatch
    return True


def _communicator(is_sequence_parallel: bool) -> Communicator:
    group: Any = find("vllm.distributed", "get_ep_group" if is_sequence_parallel else "get_dp_group")()
    return group.device_communicator.hpu_tp
