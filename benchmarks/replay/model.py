"""vllm-gaudi's own MiniMax-M2, operators, attention, adapter and regional compilation, on CPU tensors with no engine.

This process is rank 0 of two, in a group whose collectives do nothing.
"""

import importlib
import json
import os
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from benchmarks.replay.backend import nothing

RANKS = 2
MOST_BLOCKS = 128
_BLOCK = 128
_WIDTH = 32  # The host's time does not depend on it.


def platform() -> str:
    return "benchmarks.replay.cpu_platform.CpuGaudiPlatform"


def import_vllm(gaudi: Path, folder: Path) -> None:
    os.environ.update(VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1", HF_HUB_OFFLINE="1", VLLM_LOGGING_LEVEL="ERROR")
    os.environ.update(VLLM_PLUGINS="cpu_gaudi", VLLM_BUILD="1.23.0.695", VLLM_USE_V2_MODEL_RUNNER="0")
    os.environ["VLLM_CACHE_ROOT"] = str(folder)
    (metadata := folder / "cpu_gaudi-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: cpu-gaudi\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(f"[vllm.platform_plugins]\ncpu_gaudi = {__name__}:platform\n")
    sys.path[:0] = str(gaudi), str(folder)
    for name in ("nms", "qnms"):  # PyPI's torchvision cannot load its C++ half beside a CPU build of torch.
        torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")

    from vllm import ModelRegistry
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()
    for name in ("attention", "fused_moe", "grouped_topk_router", "layernorm", "rotary_embedding", "fp8"):
        importlib.import_module(f"vllm_gaudi.ops.hpu_{name}")
    model = importlib.import_module("vllm_gaudi.models.minimax_m2").HpuMiniMaxM2ForCausalLM
    ModelRegistry.register_model("MiniMaxM2ForCausalLM", model)
    torch.hpu.Stream = torch.hpu.Event = object


def configure(layers: int, experts: int, folder: Path) -> Any:
    from vllm.engine.arg_utils import EngineArgs

    settings = {
        "architectures": ["MiniMaxM2ForCausalLM"],
        "model_type": "minimax_m2",
        "vocab_size": 256,
        "hidden_size": _WIDTH,
        "intermediate_size": _WIDTH * RANKS,
        "num_hidden_layers": layers,
        "num_attention_heads": 6 * RANKS,
        "num_key_value_heads": RANKS,
        "head_dim": 128,
        "rotary_dim": 64,
        "max_position_embeddings": 512,
        "num_local_experts": experts,
        "num_experts_per_tok": 8,
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
        "rms_norm_eps": 1e-6,
        "bos_token_id": None,
        "eos_token_id": None,
        "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "partial_rotary_factor": 0.5},
        "quantization_config": {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [_WIDTH] * 2,
        },
    }
    (folder / "config.json").write_text(json.dumps(settings))
    options = {"dtype": "bfloat16", "max_model_len": 512, "skip_tokenizer_init": True, "load_format": "dummy"}
    arguments = EngineArgs(str(folder), tensor_parallel_size=RANKS, distributed_executor_backend="mp", **options)
    return arguments.create_engine_config()


def join_group() -> None:
    from torch.testing._internal.distributed.fake_pg import FakeStore
    from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment, parallel_state
    from vllm.distributed.device_communicators.shm_broadcast import MessageQueue

    dist.init_process_group("fake", rank=0, world_size=RANKS, store=FakeStore())
    new_group = dist.new_group
    dist.new_group = lambda ranks, **_: new_group(ranks, backend="fake")
    parallel_state._node_count = lambda group: 1
    MessageQueue.create_from_process_group = staticmethod(nothing)
    init_distributed_environment(RANKS, 0, "unused://", 0, "fake")
    ensure_model_parallel_initialized(RANKS, 1)


def load_runner(config: Any) -> Any:
    """A runner that holds only the model, so that its own methods can compile it."""
    from vllm.model_executor.model_loader import dummy_loader, get_model
    from vllm_gaudi.extension.environment import set_vllm_config
    from vllm_gaudi.v1.worker import hpu_model_runner as source

    def randomize(self: Any, model: torch.nn.Module, model_config: Any) -> None:
        for name, weight in model.named_parameters():
            weight.data.copy_(torch.randn(weight.shape) / 10 + ("norm" in name or "scale" in name))

    torch.manual_seed(0)
    dummy_loader.DummyModelLoader.load_weights = randomize
    set_vllm_config(config)
    # The plugin checks the model's sums as it loads. To those checks, the other rank is a copy of this one.
    with mock.patch.object(dist, "all_reduce", lambda tensor, *_, **__: tensor.mul_(RANKS)):
        model = get_model(vllm_config=config).to("cpu")  # The move builds the experts' lists, as the runner's does.
    for layer in model.model.layers:
        caches = (torch.zeros((MOST_BLOCKS + 1) * _BLOCK, 1, 128, dtype=torch.bfloat16) for _ in "kv")
        layer.self_attn.attn.kv_cache = (*caches, None, None)
    source.modify_model_layers(model, source.get_target_layer_suffix_list("minimax_m2"))
    source.is_fake_hpu = lambda: False
    runner = object.__new__(source.HPUModelRunner)
    runner.vllm_config, runner.sampler = config, torch.nn.Identity()
    runner.model = source.HpuModelAdapter(model, config)
    torch._dynamo.config.cache_size_limit = MOST_BLOCKS
    return runner


def decode_inputs(batch: int, position: int) -> dict[str, Any]:
    from vllm_gaudi.v1.attention.backends.hpu_attn import HPUAttentionMetadataV1
    from vllm_gaudi.v1.worker.hpu_model_runner import trim_attn_metadata

    blocks = torch.arange(batch)
    metadata = HPUAttentionMetadataV1.make_decode_metadata(
        block_list=blocks.clone(),
        block_usage=torch.full((batch,), position + 1.0, dtype=torch.bfloat16),
        block_groups=blocks.clone(),
        input_positions=None,
        slot_mapping=(blocks * _BLOCK + position).view(batch, 1).clone(),
        block_size=_BLOCK,
        **{f"{kind}_block_{part}": None for kind in ("window", "chunked") for part in ("list", "usage", "groups")},
    )
    return {
        "input_ids": (blocks.view(batch, 1) * 37 + position * 11) % 256,
        "positions": torch.full((batch, 1), position),
        "attn_metadata": trim_attn_metadata(metadata),
    }


def step(runner: Any, inputs: dict[str, Any]) -> torch.Tensor:
    return runner.model.compute_logits(runner.model(**inputs).flatten(0, 1))
