from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase

from hpu_tp import bridge


class MarkingCommunicator(DeviceCommunicatorBase):
    """vLLM's collectives with a graph break before each, as on the Gaudi platforms."""

    def all_reduce(self, input_):
        bridge.mark_step()
        return super().all_reduce(input_)

    def all_gather(self, input_, dim=-1):
        bridge.mark_step()
        return super().all_gather(input_, dim)
