"""Puts all of the plugin's hooks into vLLM, or none of them."""

import functools
import itertools

import msgspec
from torch import nn

from hpu_tp.collectives.steps import optimize
from hpu_tp.integrations import extension
from hpu_tp.integrations.vllm import communicator, dispatch, loading, logger, metadata, minimax, summary, wire
from hpu_tp.integrations.vllm.hook_points import find, moved
from hpu_tp.settings import PREFIX, Settings

_models = itertools.count()


@functools.cache  # vLLM may load its plugins more than once.
def install(settings: Settings) -> None:
    platform = type(find("vllm.platforms", "current_platform"))
    if not hasattr(platform, "get_device_communicator_cls"):
        raise moved(f"{platform.__name__}.get_device_communicator_cls is missing")
    known_variables = find("vllm.envs", "environment_variables")
    initialize_model = loading.find_initializer()
    stock_broadcast = metadata.find_broadcast()

    communicator.install(platform, settings)
    metadata.install(stock_broadcast)
    loading.after_initializing(initialize_model, functools.partial(_adapt, settings))
    # Every Ray executor of every version copies the variables in this table to its workers.
    for field in msgspec.structs.fields(Settings):
        known_variables[PREFIX + field.name.upper()] = functools.partial(getattr, settings, field.name)


def _adapt(settings: Settings, model: nn.Module, vllm_config: object) -> None:
    """Runs on a model that has no weights yet, so before HPU graphs wrap it and before the KV cache is sized."""
    tensor_parallel = communicator.of_tensor_parallel_group()
    norms = minimax.apply_qk_norm(model, vllm_config, settings) if tensor_parallel else None
    optimize(model)
    groups_dispatch = dispatch.install()
    # The runners call compute_logits, and with it the logits gather, outside the model's forward pass.
    for module in model.modules():
        if isinstance(module, find("vllm.model_executor.layers.logits_processor", "LogitsProcessor")):
            optimize(module)
    if tensor_parallel:
        extension.add_counters(communicator.counters)
        wire.narrow_hidden_states(tensor_parallel, vllm_config)
    # A draft model comes after the one that is served.
    if next(_models) == 0 and find("vllm.distributed", "get_world_group")().rank == 0:
        logger.info("%s", summary.describe(model, tensor_parallel, norms, groups_dispatch))
