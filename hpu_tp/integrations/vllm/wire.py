"""HPU_TP_WIRE=bf16 in vLLM, whose layers send hidden states and norm variances through the same call."""

from typing import Any

from torch import Tensor

from hpu_tp.collectives.scheduling.narrowing import Narrowed
from hpu_tp.integrations.vllm.communicator import HpuTpCommunicator


def narrow_hidden_states(communicator: HpuTpCommunicator, vllm_config: Any) -> None:
    """They are told apart by their width: a variance has one column for each norm."""
    activations, all_reduce = communicator.hpu_tp.activations, communicator.all_reduce
    if not isinstance(activations, Narrowed):
        return
    hidden_size = vllm_config.model_config.get_hidden_size()

    def all_reduce_narrowly(input_: Tensor) -> Tensor:
        if input_.dim() < 2 or input_.shape[-1] != hidden_size:
            return all_reduce(input_)
        return all_reduce(activations.summand(input_)).to(input_.dtype)

    vars(communicator)["all_reduce"] = all_reduce_narrowly
