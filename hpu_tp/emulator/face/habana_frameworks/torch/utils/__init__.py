"""Utilities."""

from hpu_tp.emulator.unsupported import missing_attributes

from . import debug, event_dispatcher, experimental, internal

__getattr__ = missing_attributes(__name__)
