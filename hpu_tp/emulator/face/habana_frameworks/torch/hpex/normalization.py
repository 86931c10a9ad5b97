"""Norms."""

from hpu_tp.emulator.hpex.layers import FusedRMSNorm
