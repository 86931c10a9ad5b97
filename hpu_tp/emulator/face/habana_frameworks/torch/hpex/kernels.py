"""Fused layers."""

from hpu_tp.emulator.hpex.layers import (
    CTCLoss,
    CustomSoftmax,
    FusedSDPA,
    RotaryPosEmbeddingHelperV1,
    RotaryPosEmbeddingHelperV2,
    RotaryPosEmbeddingHelperV3,
    RotaryPosEmbeddingMode,
    apply_rotary_pos_emb,
)
