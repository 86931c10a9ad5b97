"""A vLLM platform for the tests. The official wheel has no CPU kernels, so this supplies them in plain torch.

It takes the place that vllm-gaudi has on a Gaudi. The engine, scheduler, executor, loader, layers, models and groups
stay vLLM's own.
"""


def register():
    return f"{__name__}.device.PlainPlatform"


def register_kernels():
    from tests.integrations.vllm.platform import kernels

    kernels.install()
