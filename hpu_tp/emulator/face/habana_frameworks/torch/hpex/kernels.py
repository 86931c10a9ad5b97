"""Fused layers."""

from hpu_tp.emulator.hpex.layers import (
    FusedSDPA,
    RotaryPosEmbeddingHelperV2,
    RotaryPosEmbeddingMode,
    apply_rotary_pos_emb,
)
