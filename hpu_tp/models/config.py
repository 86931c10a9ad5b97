"""MiniMax-M2's config.json, as published or as transformers writes it."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from hpu_tp.errors import InputError
from hpu_tp.models.qk_norm import check_heads

ARCHITECTURE = "MiniMaxM2ForCausalLM"
_MAX_JSON_BYTES = 64 * 2**20  # The published index, of some 96,000 tensors, is well below this.

# Options that would change the maths, and the values that the runner implements.
_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu",),
    "scoring_func": ("sigmoid",),
    "use_routing_bias": (True,),
    "use_qk_norm": (True,),
    "qk_norm_type": ("per_layer",),
    "attention_bias": (False,),
    "shared_intermediate_size": (0, None),
    "sliding_window": (None,),
}

Size = Annotated[int, Meta(gt=0)]
Positive = Annotated[float, Meta(gt=0)]


class _Rope(msgspec.Struct, frozen=True):
    rope_type: str = "default"
    type: str = "default"
    rope_theta: Positive | None = None
    partial_rotary_factor: Positive | None = None


class _Quantization(msgspec.Struct, frozen=True):
    quant_method: str
    weight_block_size: tuple[Size, Size] | None = (128, 128)


class ModelConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The fields keep the file's names. The defaults are transformers'."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size
    num_local_experts: Size
    num_experts_per_tok: Size
    head_dim: Size = 128
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    num_mtp_modules: int = 0
    rope_theta: Positive | None = None
    rotary_dim: Size | None = None
    partial_rotary_factor: Positive | None = None
    rope_parameters: _Rope | None = None
    rope_scaling: _Rope | None = None
    quantization_config: _Quantization | None = None

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if self.num_experts_per_tok > self.num_local_experts:
            raise ValueError("num_experts_per_tok must not exceed num_local_experts")
        for what, stated in (("base", self._stated_bases()), ("dimension", self._stated_channels())):
            if len(stated) > 1:
                raise ValueError(f"its fields disagree on the rotary {what}, {sorted(stated)}: keep the right one")
        if self.rotary_channels % 2 or not 0 < self.rotary_channels <= self.head_dim:
            raise ValueError("the rotary dimension must be even and at most head_dim")
        if any({rope.rope_type, rope.type} != {"default"} for rope in self._ropes()):
            raise ValueError("scaled rotary embeddings are not supported")
        if self.quantization_config and (self.quantization_config.quant_method != "fp8" or not self.fp8_block):
            raise ValueError("the only supported quantization is block FP8")

    def _ropes(self) -> list[_Rope]:
        """Each generation of transformers has its own place for the rotary settings."""
        outermost = _Rope(rope_theta=self.rope_theta, partial_rotary_factor=self.partial_rotary_factor)
        return [rope for rope in (outermost, self.rope_parameters, self.rope_scaling) if rope]

    def _stated_bases(self) -> set[float]:
        return {rope.rope_theta for rope in self._ropes() if rope.rope_theta}

    def _stated_channels(self) -> set[int]:
        factors = [rope.partial_rotary_factor for rope in self._ropes() if rope.partial_rotary_factor]
        return {int(self.head_dim * factor) for factor in factors} | ({self.rotary_dim} if self.rotary_dim else set())

    @property
    def rotary_base(self) -> float:
        return min(self._stated_bases(), default=5e6)

    @property
    def rotary_channels(self) -> int:
        return min(self._stated_channels(), default=self.head_dim)

    @property
    def fp8_block(self) -> tuple[int, int] | None:
        return self.quantization_config.weight_block_size if self.quantization_config else None

    def check_layout(self, size: int, *, expert_parallel: bool = False, replicas: int = 1) -> None:
        """Refuses a number of ranks that this model cannot be shared between."""
        check_heads(self.num_attention_heads, self.num_key_value_heads, size)
        shared = "num_local_experts" if expert_parallel else "intermediate_size"
        if getattr(self, shared) < size:
            raise InputError(f"TP size {size} exceeds the model's {shared} of {getattr(self, shared)}: use fewer ranks")
        if self.num_local_experts < replicas * (size if expert_parallel else 1):
            raise InputError(f"{self.num_local_experts} experts are too few for {replicas} replicas: use fewer ranks")


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    fields = read_json(path)
    named = fields.get("architectures") or fields.get("model_type")
    if named not in ([ARCHITECTURE], "minimax_m2"):
        raise InputError(f"{path} describes {named or 'no architecture'!r}: give a checkpoint of {ARCHITECTURE}")
    for name, values in _IMPLEMENTED.items():
        if fields.get(name, values[0]) not in values:
            raise InputError(f"{path} sets {name}={fields[name]!r}: only {values[0]!r} is supported")
    try:
        return msgspec.convert(fields, ModelConfig)
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is not a usable MiniMax-M2 config: {error}") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MAX_JSON_BYTES:
            raise InputError(f"{path} is larger than {_MAX_JSON_BYTES >> 20} MiB: restore it from the checkpoint")
        return msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=dict[str, Any])
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror}): give a complete checkpoint folder") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"{path} is not a JSON object in UTF-8 ({error}): restore it from the checkpoint") from None
