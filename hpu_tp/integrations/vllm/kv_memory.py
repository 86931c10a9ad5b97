"""Whether device memory can be spared before vLLM sizes its KV cache, which it does from what is then free."""

import os
from typing import Any

import torch

_MARGIN = 0.05  # Of the free memory, for whatever else the runner allocates before it measures.


def has_room_for_the_cache(vllm_config: Any, values_per_token: int) -> bool:
    """vLLM does not start unless the cache holds the longest request, or the blocks that were asked for."""
    model = vllm_config.model_config
    cache = vllm_config.cache_config
    blocks = cache.num_gpu_blocks_override or model.max_model_len // cache.block_size + 1
    value_bytes = 1 if cache.cache_dtype.startswith("fp8") else model.dtype.itemsize
    needed = (blocks + 1) * cache.block_size * values_per_token * value_bytes  # One more block takes the padding.

    free = torch.get_device_module("hpu").mem_get_info()[0] * (1 - _MARGIN)
    for_graphs = 0.0 if model.enforce_eager else _share_for_graphs()
    return free * cache.gpu_memory_utilization * (1 - for_graphs) >= needed


def _share_for_graphs() -> float:
    try:
        return float(os.environ["VLLM_GRAPH_RESERVED_MEM"])
    except (KeyError, ValueError):
        return 0.1  # vllm-gaudi's default, which it takes for a mistyped value too.
