"""transformers' unsharded MiniMax-M2: random checkpoints of it, and the answers to compare with."""

import zlib
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from hpu_tp.errors import InputError
from hpu_tp.models.checkpoint import Checkpoint
from hpu_tp.models.config import ModelConfig, read_json

FP32_TOLERANCE = 1e-4
"""Of the largest error in a logit. It grows in proportion where logits exceed 10, as their rounding does."""
BF16_TOLERANCE = 0.1
"""Of the errors' root mean square over the logits'. Rounding can change a choice of expert, so maxima say little."""

# The real model's depth and head counts, so that the same TP sizes fit. No TP size above 1 divides the vocabulary.
NARROW = {
    "num_hidden_layers": 62,
    "num_attention_heads": 48,
    "num_key_value_heads": 8,
    "head_dim": 8,
    "rotary_dim": 4,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_local_experts": 16,
    "num_experts_per_tok": 4,
    "vocab_size": 1009,
}


def load_transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise InputError("this needs transformers, which is not installed: pip install 'hpu-tp[demo]'") from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # A release that ignores `rotary_dim` would rotate whole heads, and give wrong answers to compare with.
    config = getattr(transformers, "MiniMaxM2Config", None)
    if config is None or config(head_dim=8, rotary_dim=4).rope_parameters.get("partial_rotary_factor") != 0.5:
        raise InputError(
            f"transformers {transformers.__version__} is too old for MiniMax-M2: pip install --upgrade transformers"
        )
    return transformers


def write_random_checkpoint(folder: Path, *, seed: int = 0, **config: Any) -> None:
    """Writes a narrow MiniMax-M2. `config` overrides the fields of NARROW."""
    random_model(seed=seed, **config).save_pretrained(folder)


def random_model(*, seed: int = 0, **config: Any) -> Any:
    transformers = load_transformers()
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = transformers.MiniMaxM2ForCausalLM(transformers.MiniMaxM2Config(**_narrow_with(config)))
        for name, weight in model.state_dict().items():
            _randomize(name, weight)
    return model.eval()


def _narrow_with(config: dict[str, Any]) -> dict[str, Any]:
    return {**NARROW, "bos_token_id": None, "eos_token_id": None, "use_routing_bias": True, **config}


def _randomize(name: str, weight: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """The usual ones and zeros would hide a wrongly sharded norm weight or an unused routing bias."""
    if name.endswith("norm.weight"):
        return weight.uniform_(0.5, 1.5, generator=generator)
    if name.endswith("e_score_correction_bias"):
        return weight.normal_(std=0.1, generator=generator)
    std = 1 if name.endswith("embed_tokens.weight") else 0.5 * weight.shape[-1] ** -0.5
    return weight.normal_(std=std, generator=generator)


class RandomCheckpoint(Checkpoint):
    """Draws each tensor from its name, so that all ranks agree without a file, or transformers to write one."""

    def __init__(self, **config: Any) -> None:
        self.fields = _narrow_with(config)
        self.config, self._stacked = msgspec.convert(self.fields, ModelConfig), False
        self.shapes = dict(self._expected_shapes())

    def read(self, name: str, *index: int | slice) -> Tensor:
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        return _randomize(name, torch.empty(self.shapes[name]), generator)[index]


class Reference:
    """transformers' model of a checkpoint, in fp32 on the host."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        transformers = load_transformers()
        if isinstance(checkpoint, RandomCheckpoint):
            fields = checkpoint.fields
        else:
            fields = read_json(checkpoint.folder / "config.json")
            fields["num_hidden_layers"] = checkpoint.config.num_hidden_layers
        # It gets the weights dequantised, since its own FP8 loader needs further packages.
        fields.pop("quantization_config", None)
        weights = {name: checkpoint.read(name) for name in checkpoint.shapes}
        self._model = transformers.MiniMaxM2ForCausalLM.from_pretrained(
            None, config=transformers.MiniMaxM2Config(**fields), state_dict=weights, dtype=torch.float32
        )

    @torch.inference_mode()
    def logits(self, prompts: list[list[int]], tokens: Tensor) -> Tensor:
        """The logits from which each of `tokens`, [batch, steps], would be chosen after the ones before it."""
        rows = [
            self._model(torch.tensor([prompt + row[:-1]])).logits[0, len(prompt) - 1 :]
            for prompt, row in zip(prompts, tokens.tolist(), strict=True)
        ]
        return torch.stack(rows)
