"""Small random checkpoints, and what transformers computes from them."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

LAYERS = 3
NEW_TOKENS = 8
BLOCK = 128
PROMPTS = [[5, 17, 200, 31, 99, 4, 150, 8, 77, 23, 61], [42, 7, 130, 250, 18, 90, 3, 211, 66, 12, 101]]

_FAMILIES = {
    "MiniMaxM2": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "partial_rotary_factor": 0.5},
    },
    "Mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "Qwen3Moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": True},
    "Llama": {},
}
_NOT_QUANTIZED = [
    f"model.layers.{layer}.{name}" for layer in range(LAYERS) for name in ("mlp.experts", "block_sparse_moe.experts")
]
_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
_QUANTIZATION = {
    "block": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK, BLOCK],
        "ignored_layers": _NOT_QUANTIZED,
    },
    "channel": {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {
            "attention": {
                "targets": ["Linear"],
                "weights": {**_FP8, "strategy": "channel", "dynamic": False},
                "input_activations": {**_FP8, "strategy": "token", "dynamic": True},
            }
        },
        "ignore": ["lm_head", "re:.*experts.*"],
    },
}


@dataclass(frozen=True)
class Checkpoint:
    path: str
    tokens: list
    """transformers' greedy continuation of each prompt."""
    logprobs: torch.Tensor
    """transformers' log-probabilities at each position of prompt and continuation: [prompt, position, token]."""

    @property
    def sequences(self):
        return [prompt + tokens for prompt, tokens in zip(PROMPTS, self.tokens, strict=True)]


def make(folder, kv_heads=2, fp8=None, family="MiniMaxM2"):
    """With `fp8`, "block" or "channel", the attention weights are FP8 and transformers gets them dequantized."""
    import transformers

    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(
        vocab_size=256,
        hidden_size=256,
        intermediate_size=64,
        num_hidden_layers=LAYERS,
        num_attention_heads=8,
        num_key_value_heads=kv_heads,
        head_dim=128,
        max_position_embeddings=64,
        bos_token_id=None,
        eos_token_id=None,
        initializer_range=0.05,
        **_FAMILIES[family],
    )
    model = getattr(transformers, f"{family}ForCausalLM")(config).eval().requires_grad_(False)
    quantized = {}
    for name, tensor in model.state_dict().items():
        # The defaults are uniform, which hides a wrong shard.
        if "norm" in name:
            tensor.uniform_(0.5, 1.5)
        elif "e_score_correction_bias" in name:
            tensor.normal_(0, 0.1)
        elif ".self_attn." in name:
            tensor.view(-1, BLOCK, tensor.shape[1]).mul_(torch.rand(len(tensor) // BLOCK, 1, 1) + 0.25)
            if fp8:
                quantized |= _quantize(name, tensor, fp8)
    model.save_pretrained(folder)

    weights, settings = Path(folder, "model.safetensors"), Path(folder, "config.json")
    save_file(load_file(weights) | quantized, weights.with_suffix(".new"), metadata={"format": "pt"})
    weights.with_suffix(".new").replace(weights)
    extra = {"rotary_dim": 64, "scoring_func": "sigmoid", "use_routing_bias": True} if family == "MiniMaxM2" else {}
    if fp8:
        extra["quantization_config"] = _QUANTIZATION[fp8]
    settings.write_text(json.dumps(json.loads(settings.read_text()) | extra))

    sequences = torch.tensor(PROMPTS)
    for _ in range(NEW_TOKENS):
        sequences = torch.cat([sequences, model(sequences).logits[:, -1:].argmax(-1)], dim=1)
    return Checkpoint(str(folder), sequences[:, -NEW_TOKENS:].tolist(), model(sequences).logits.log_softmax(-1))


def _quantize(name, weight, scheme):
    """Returns the FP8 tensors, and rounds `weight` to their values."""
    rows, columns = (BLOCK, BLOCK) if scheme == "block" else (1, weight.shape[1])
    tiles = weight.view(-1, rows, weight.shape[1] // columns, columns)
    scale = tiles.abs().amax(dim=(1, 3), keepdim=True) / 448
    stored = (tiles / scale).to(torch.float8_e4m3fn)
    tiles.copy_(stored.float() * scale)
    scale_name = name + ("_scale_inv" if scheme == "block" else "_scale")
    return {name: stored.view(weight.shape), scale_name: scale[:, 0, :, 0].contiguous()}
