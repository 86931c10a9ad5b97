"""Compares the first layer of vLLM's model with that of transformers, on the host. One layer fits in its memory."""

import functools
import random
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from hpu_tp import bridge
from hpu_tp.checks.reference import load_transformers
from hpu_tp.checks.verify.workload import Check
from hpu_tp.checks.vllm_engine import Engine
from hpu_tp.errors import InputError

_NAME = "the first layer agrees with transformers"
# In vLLM, each of their layers returns the output of its MLP or experts, and the sum of all that came before.
_MODEL_TYPES = ("minimax_m2", "llama", "mixtral", "qwen3_moe")
_WANTED = ("model.embed_tokens.", "model.layers.0.", "model.norm.")
_TOKENS = 128
_LIMIT, _QUANTIZED_LIMIT = 0.05, 0.2
# Rounding changes the choice of experts for a few tokens, which then differ widely.
_SHARE_OF_TOKENS = 0.8


class _UnknownModelError(Exception):
    """Says why there is nothing to compare with."""


def check_first_layer(engine: Engine) -> Check:
    model_config = engine.config.model_config
    length = min(_TOKENS, engine.max_length - 1, engine.config.scheduler_config.max_num_batched_tokens)
    prompt = random.Random(0).choices(range(engine.vocab_size), k=length)
    try:
        if (model_type := model_config.hf_config.model_type) not in _MODEL_TYPES:
            raise _UnknownModelError(f"hpu_tp has not been tested with the layers of {model_type}")
        mlp_output, residual = _served_outputs(engine, prompt)
        if engine.replica > 0:
            return Check(_NAME, None, "only the first replica's is compared")
        errors = _errors(_reference(engine.config), prompt, mlp_output, residual)
    except (_UnknownModelError, InputError) as reason:
        return Check(_NAME, None, str(reason))
    limit = _QUANTIZED_LIMIT if engine.is_quantized else _LIMIT
    figures = " and ".join(f"{error:.1e} in its {block}" for block, error in errors.items())
    return Check(_NAME, all(error <= limit for error in errors.values()), f"relative error {figures} (limit {limit:g})")


def _served_outputs(engine: Engine, prompt: list[int]) -> list[Tensor]:
    engine.on_workers(_listen)
    engine.add("first layer", prompt, 1)
    while engine.busy:
        engine.step()
    outputs = engine.on_workers(_stop_listening)[0]
    if not outputs:
        raise _UnknownModelError("the model is compiled whole, so its layers cannot be watched")
    return [output.flatten(0, -2)[: len(prompt)] for output in outputs]


def _listen(worker: Any) -> None:
    runner = worker.model_runner
    heard: list[Tensor] = []

    def keep(_layer: Any, _inputs: Any, outputs: tuple[Tensor, Tensor]) -> None:
        if not heard and not torch.compiler.is_compiling():
            heard.extend(output.clone() for output in outputs)

    hook = runner.get_model().model.layers[0].register_forward_hook(keep)
    forward = runner.model.forward
    worker.hpu_tp_listening = heard, hook, forward
    if bridge.state() is not bridge.State.EAGER:  # An HPU graph would give away the memory of what the hook keeps.
        runner.model.forward = functools.partial(_without_hpu_graph, forward)


def _without_hpu_graph(forward: Any, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs | {"bypass_hpu_graphs": True})


def _stop_listening(worker: Any) -> list[Tensor]:
    heard, hook, forward = vars(worker).pop("hpu_tp_listening")
    hook.remove()
    if bridge.state() is not bridge.State.EAGER:
        worker.model_runner.model.forward = forward
    return [output.cpu().float() for output in heard]


@torch.inference_mode()
def _errors(model: Any, prompt: list[int], mlp_output: Tensor, residual: Tensor) -> dict[str, float]:
    """The MLP gets the engine's own input, so that errors of the attention do not change its choice of experts."""
    layer = model.layers[0]
    attended = []
    layer.self_attn.register_forward_hook(lambda _module, _inputs, outputs: attended.append(outputs[0][0]))
    tokens = torch.tensor([prompt])
    model(tokens, use_cache=False)
    attention_error = (residual - model.embed_tokens(tokens)[0] - attended[0]).norm(dim=-1)
    # The engine has rounded the sum, in which the attention may be a small part.
    attention_error = (attention_error - torch.finfo(torch.bfloat16).eps * residual.norm(dim=-1)).relu()
    expected = layer.mlp(layer.post_attention_layernorm(residual[None]))[0]
    by_token = {
        "attention": attention_error / attended[0].norm(dim=-1),
        "MLP or experts": (mlp_output - expected).norm(dim=-1) / expected.norm(dim=-1),
    }
    return {block: errors.quantile(_SHARE_OF_TOKENS).item() for block, errors in by_token.items()}


def _reference(config: Any) -> Any:
    """The model without its head and its other layers, in fp32."""
    transformers = load_transformers()
    fields = config.model_config.hf_config.to_dict() | {"num_hidden_layers": 1}
    for name in ("quantization_config", "layer_types"):
        fields.pop(name, None)
    config_class = transformers.CONFIG_MAPPING[fields["model_type"]]
    model, loading = transformers.MODEL_MAPPING[config_class].from_pretrained(
        None, config=config_class(**fields), state_dict=_weights(config), dtype=torch.float32, output_loading_info=True
    )
    if loading["missing_keys"]:
        raise _UnknownModelError("the checkpoint is not in safetensors files, unquantized or as FP8")
    return model


def _weights(config: Any) -> dict[str, Tensor]:
    from vllm.model_executor.model_loader.weight_utils import download_weights_from_hf

    model = config.model_config
    if config.load_config.load_format == "dummy":
        raise _UnknownModelError("the engine's weights are random")
    folder = model.model
    if not Path(folder).is_dir():  # The engine has already fetched them.
        folder = download_weights_from_hf(folder, config.load_config.download_dir, ["*.safetensors"], model.revision)
    stored: dict[str, Tensor] = {}
    for path in sorted(Path(folder).glob("*.safetensors")):
        with safe_open(path, framework="pt") as file:
            stored |= {name: file.get_tensor(name) for name in file.keys() if name.startswith(_WANTED)}  # noqa: SIM118
    weights = {}
    for name, tensor in stored.items():
        scale = stored.get(f"{name}_scale_inv", stored.get(f"{name}_scale"))
        if tensor.is_floating_point() and not name.endswith(("_scale", "_scale_inv")):
            weights[name] = tensor.float() if scale is None else _dequantized(tensor, scale, model.hf_config)
    return weights


def _dequantized(weight: Tensor, scale: Tensor, hf_config: Any) -> Tensor:
    """There is one scale for each block, each row, or the whole."""
    if block := hf_config.quantization_config.get("weight_block_size"):
        rows, columns = (torch.arange(size) // width for size, width in zip(weight.shape, block, strict=True))
        return weight.float() * scale[rows][:, columns]
    if scale.numel() not in (1, len(weight)):
        raise _UnknownModelError("the checkpoint's scales have an unknown layout")
    return weight.float() * scale.reshape(-1, 1)
