"""Loaded for lazy mode without lazy collectives."""

from hpu_tp.emulator.groups import ProcessGroupHCCL
