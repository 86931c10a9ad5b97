"""Loaded for lazy mode without lazy collectives."""

from hpu_tp.emulator.groups import ProcessGroupHCCL
from hpu_tp.emulator.unsupported import missing_attributes

__getattr__ = missing_attributes(__name__)
