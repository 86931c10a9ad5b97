"""Norms."""

from hpu_tp.emulator.hpex.layers import FusedRMSNorm
from hpu_tp.emulator.unsupported import missing_attributes

__getattr__ = missing_attributes(__name__)
