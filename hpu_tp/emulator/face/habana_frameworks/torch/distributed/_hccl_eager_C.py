"""Loaded for eager mode."""

from hpu_tp.emulator.groups import ProcessGroupHCCL
