"""Small random checkpoints, and what transformers computes from them."""

import functools
import json
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor

LAYERS = 3
VOCABULARY = 256
END_OF_SEQUENCE = 255
NEW_TOKENS = 8
ROPE_THETA = 5e6
PROMPTS = [[5, 17, 200, 31, 99, 4, 150, 8, 77, 23, 61], [42, 7, 130, 250, 18, 90, 3, 211, 66, 12, 101]]

_CHAT = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant: "
_BLOCK = 128
_QUANTIZED = re.compile(r"_proj\.weight|\.experts\.")
_ROPE = {"rope_type": "default", "rope_theta": ROPE_THETA, "partial_rotary_factor": 0.5}
FAMILIES: dict[str, dict[str, Any]] = {
    "MiniMaxM2": {"num_local_experts": 8, "num_experts_per_tok": 2, "rope_parameters": _ROPE},
    "Mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "Qwen3Moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "norm_topk_prob": True},
    "Llama": {},
}
_ONLY_FOR_VLLM = {"rotary_dim": 64, "rope_theta": ROPE_THETA, "scoring_func": "sigmoid", "use_routing_bias": True}
_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
_INPUT_SCALE = 1 / 16
_GROUP = 32
_INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": _GROUP}
_INT4_CONFIG = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"linear": {"targets": ["Linear"], "weights": _INT4}},
    "ignore": ["lm_head"],
}


@dataclass(frozen=True)
class TinyModel:
    family: str = "MiniMaxM2"
    """The start of transformers' class names, such as Llama, Mixtral or Qwen3Moe."""
    layers: int = LAYERS
    kv_heads: int = 2
    fp8: Literal["block", "channel", "static"] | None = None
    """For attention and experts; `static` is `channel` with fixed input scales. transformers gets the same values."""
    int4: bool = False
    """For attention and experts, as compressed-tensors packs them. transformers gets the same values."""
    seed: int = 0
    config: tuple[tuple[str, Any], ...] = field(default=(), hash=False)
    """Other fields of transformers' configuration."""
    vision: dict[str, Any] | None = field(default=None, hash=False)
    """The fields of a vision tower. The model is then the whole one, and all of the above is about its text model."""
    rewrite: Callable[[Path], None] | None = None
    """Edits the saved folder, for a family that vLLM reads in another form than transformers writes."""


class TinyCheckpoint:
    def __init__(self, model: TinyModel, folder: Path) -> None:
        self.path = str(folder)
        self.reference = _random_model(model)
        self.reference.save_pretrained(folder)
        _write_tokenizer(folder, dict(model.config).get("eos_token_id"))
        extra: dict[str, Any] = dict(_ONLY_FOR_VLLM) if model.family == "MiniMaxM2" else {}
        if model.fp8:
            extra["quantization_config"] = _quantization_config(model.fp8)
            _store_as_fp8(folder / "model.safetensors", model.fp8)
        if model.int4:
            extra["quantization_config"] = _INT4_CONFIG
            _store_as_int4(folder / "model.safetensors")
        settings = folder / "config.json"
        settings.write_text(json.dumps(json.loads(settings.read_text()) | extra))
        if model.rewrite:
            model.rewrite(folder)

    @functools.cached_property
    def tokens(self) -> list[list[int]]:
        """transformers' greedy continuation of each of PROMPTS."""
        sequences = torch.tensor(PROMPTS)
        for _ in range(NEW_TOKENS):
            sequences = torch.cat([sequences, self.reference(sequences).logits[:, -1:].argmax(-1)], dim=1)
        return sequences[:, -NEW_TOKENS:].tolist()

    def logprobs(self, prompt: list[int], tokens: list[int]) -> Tensor:
        """transformers' distribution for each of `tokens`, given the prompt and those before it."""
        return self.reference(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)


def _random_model(model: TinyModel) -> Any:
    # transformers would import it, and PyPI's does not load beside a CPU build of torch.
    sys.modules.setdefault("torchvision", None)  # type: ignore[arg-type]
    import transformers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(model.seed)
    network = _network(transformers, model).eval().requires_grad_(False)
    for name, tensor in network.state_dict().items():
        # The defaults are uniform, which hides a wrong shard.
        if "norm" in name:
            tensor.uniform_(0.5, 1.5)
        elif "bias" in name:
            tensor.normal_(0, 0.1)
        elif ".self_attn." in name and tensor.ndim == 2:
            heads = tensor.view(-1, min(_BLOCK, len(tensor)), tensor.shape[1])
            heads.mul_(torch.rand(len(heads), 1, 1) + 0.25)
        if model.fp8 and _QUANTIZED.search(name):
            stored, scale = _quantized(tensor, model.fp8)
            tensor.copy_((stored.float() * scale).view(tensor.shape))
        if model.int4 and _QUANTIZED.search(name):
            steps, scale = _in_four_bits(tensor)
            tensor.copy_((steps * scale).view(tensor.shape))
    return network


def _network(transformers: Any, model: TinyModel) -> Any:
    fields = {
        "vocab_size": VOCABULARY,
        "hidden_size": 256,
        "intermediate_size": 2 * _BLOCK if model.fp8 else 64,
        "num_hidden_layers": model.layers,
        "num_attention_heads": 8,
        "num_key_value_heads": model.kv_heads,
        "head_dim": 128,
        "max_position_embeddings": 1024,
        "bos_token_id": None,
        "eos_token_id": None,
        "initializer_range": 0.05,
    }
    fields |= FAMILIES.get(model.family, {}) | dict(model.config)
    configure = getattr(transformers, f"{model.family}Config")
    if model.vision is None:
        return transformers.AutoModelForCausalLM.from_config(configure(**fields))
    config = configure(text_config=fields, vision_config=dict(model.vision))
    return transformers.AutoModelForImageTextToText.from_config(config)


def _write_tokenizer(folder: Path, end: int | None) -> None:
    """One token for each byte, of which `end` gives way to the end of the sequence."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": _CHAT}  # transformers 4 knows it too.
    if end is not None:
        alphabet[end] = settings["eos_token"] = "<eos>"
    tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, merges=[]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _quantization_config(scheme: str) -> dict[str, Any]:
    if scheme == "block":
        return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [_BLOCK, _BLOCK]}
    dynamic = scheme == "channel"
    linear = {
        "targets": ["Linear"],
        "weights": {**_FP8, "strategy": "channel", "dynamic": False},
        "input_activations": {**_FP8, "strategy": "token" if dynamic else "tensor", "dynamic": dynamic},
    }
    form = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    return {**form, "config_groups": {"linear": linear}, "ignore": ["lm_head"]}


def _quantized(weight: Tensor, scheme: str) -> tuple[Tensor, Tensor]:
    rows, columns = (_BLOCK, _BLOCK) if scheme == "block" else (1, weight.shape[-1])
    tiles = weight.view(-1, rows, weight.shape[-1] // columns, columns)
    scale = tiles.abs().amax(dim=(1, 3), keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
    return (tiles / scale).to(torch.float8_e4m3fn), scale


def _store_as_fp8(file: Path, scheme: str) -> None:
    """transformers has split the experts for saving, and their values are already those of FP8."""
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    for name in list(filter(_QUANTIZED.search, weights)):
        stored, scale = _quantized(weights[name], scheme)
        weights[name] = stored.view(weights[name].shape)
        weights[name + ("_scale_inv" if scheme == "block" else "_scale")] = scale[:, 0, :, 0].contiguous()
        if scheme == "static":
            weights[name.removesuffix("weight") + "input_scale"] = torch.tensor([_INPUT_SCALE])
    save_file(weights, file, metadata={"format": "pt"})


def _in_four_bits(weight: Tensor) -> tuple[Tensor, Tensor]:
    groups = weight.unflatten(-1, (-1, _GROUP))
    scale = groups.abs().amax(dim=-1, keepdim=True) / 7
    return (groups / scale).round(), scale


def _store_as_int4(file: Path) -> None:
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    for name in list(filter(_QUANTIZED.search, weights)):
        weight = weights.pop(name)
        steps, scale = _in_four_bits(weight)
        nibbles = (steps.int() + 8).view(len(weight), -1, 8)
        weights[name + "_packed"] = (nibbles << torch.arange(0, 32, 4)).sum(dim=-1).int()
        weights[name + "_scale"] = scale[..., 0].contiguous()
        weights[name + "_shape"] = torch.tensor(weight.shape)
    save_file(weights, file, metadata={"format": "pt"})
