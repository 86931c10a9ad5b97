from vllm_gaudi.platform import HpuPlatform


class CpuGaudiPlatform(HpuPlatform):
    """vllm-gaudi's platform with its tensors on the CPU."""

    device_name = device_type = "cpu"
    dispatch_key = "CPU"

    @classmethod
    def get_attn_backend_cls(cls, *args: object, **kwargs: object) -> str:
        return "vllm_gaudi.v1.attention.backends.hpu_attn.HPUAttentionBackendV1"
