"""vllm-gaudi's data-parallel MoE, with one launch for its three gathers and one for its combine.

Its MoE methods gather the tokens, the expert ids and the weights in three calls of `dispatch_tensor`, and use none of
the results before the third. So only that one, which is the call after the integers, has to wait.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hpu_tp import bridge, kinds
from hpu_tp.collectives.communicator import Communicator
from hpu_tp.integrations.vllm.communicator import HpuTpCommunicator
from hpu_tp.integrations.vllm.hook_points import DeclinedError, find, require_parameters
from hpu_tp.integrations.vllm.parts import Part, on_all_ranks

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
        _take_over()

    def describe(self) -> str:
        return "Where vllm-gaudi dispatches tokens to experts, its three gathers share a launch."


def _take_over() -> None:
    stock_dispatch = find(_UTILITIES, "dispatch_tensor")
    callers = [
        module
        for name, module in list(sys.modules.items())
        if name.startswith(_CALLERS) and getattr(module, "dispatch_tensor", None) is stock_dispatch
    ]
    group = find("vllm.distributed.parallel_state", "_EP")
    experts = getattr(group, "device_communicator", None)
    if not callers or not isinstance(experts, HpuTpCommunicator):
        raise DeclinedError("no MoE layer dispatches its tokens through hpu_tp")
    stock_combine = experts.combine  # type: ignore[attr-defined]
    require_parameters(stock_dispatch, "input", "output", "is_sequence_parallel")
    require_parameters(stock_combine, "hidden_states", "is_sequence_parallel")
    step_buffers = find(_UTILITIES, "get_hpu_dp_metadata")
    dispatch = _Dispatch()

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

    # Every rank makes all of these calls before any rank judges them.
    expected = _round_trips(stock_dispatch, stock_combine)
    found = _round_trips(dispatch, combine)
    with on_all_ranks(group):
        if found != expected:
            raise DeclinedError("vllm-gaudi's dispatch and combine gave other results than a gather and a scatter")
    vars(experts)["combine"] = combine
    # Not in the utilities themselves: there the tokens are gathered alone, from inside the experts' kernel.
    for module in callers:
        vars(module)["dispatch_tensor"] = dispatch


@torch.inference_mode()
def _round_trips(dispatch: Callable[..., Tensor], combine: Callable[..., Tensor]) -> list[Any]:
    """A MoE layer's calls in both layouts, on whole numbers, whose sums do not depend on their order."""
    results = []
    for is_sequence_parallel in (False, True):
        ids = (torch.arange(8, device="cpu").view(2, 4) + dist.get_rank()) % 5
        sent = [ids.bfloat16(), ids, (ids + 1).bfloat16()]
        gathered = [dispatch(x.to("hpu"), None, is_sequence_parallel) for x in sent]
        share = combine(gathered[0] * gathered[2], is_sequence_parallel)
        results += [x.tolist() for x in (*gathered, share)]
    return results


def _communicator(is_sequence_parallel: bool) -> Communicator:
    group: Any = find("vllm.distributed", "get_ep_group" if is_sequence_parallel else "get_dp_group")()
    return group.device_communicator.hpu_tp
