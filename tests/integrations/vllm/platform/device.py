import torch
from vllm.platforms.interface import Platform, PlatformEnum

_PACKAGE = __name__.rpartition(".")[0]


class PlainPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    simple_compile_backend = "eager"
    device_control_env_var = "PLAIN_VISIBLE_DEVICES"
    communicator = f"{_PACKAGE}.communicator.MarkingCommunicator"

    @classmethod
    def get_device_communicator_cls(cls):
        return cls.communicator

    @classmethod
    def get_attn_backend_cls(cls, *args, **kwargs):
        return f"{_PACKAGE}.attention.PlainBackend"

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = f"{_PACKAGE}.worker.PlainWorker"
        vllm_config.parallel_config.disable_custom_all_reduce = True
        vllm_config.scheduler_config.async_scheduling = False

    @classmethod
    def get_device_name(cls, device_id=0):
        return "cpu"

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def manual_seed_all(cls, seed):
        pass

    @classmethod
    def is_pin_memory_available(cls):
        return False

    @classmethod
    def inference_mode(cls):
        return torch.no_grad()
