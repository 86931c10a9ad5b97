"""Loaded for lazy collectives."""

from hpu_tp.emulator.groups import ProcessGroupHCCL
