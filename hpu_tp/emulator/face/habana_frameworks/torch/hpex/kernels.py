"""Attention and rotary embedding."""

from hpu_tp.emulator.hpex.layers import (
    FusedSDPA,
    RotaryPosEmbeddingHelperV1,
    RotaryPosEmbeddingHelperV2,
    RotaryPosEmbeddingMode,
    apply_rotary_pos_emb,
)
from hpu_tp.emulator.unsupported import missing_attributes

__all__ = [
    "FusedSDPA",
    "RotaryPosEmbeddingHelperV1",
    "RotaryPosEmbeddingHelperV2",
    "RotaryPosEmbeddingMode",
    "apply_rotary_pos_emb",
]
__getattr__ = missing_attributes(__name__)
