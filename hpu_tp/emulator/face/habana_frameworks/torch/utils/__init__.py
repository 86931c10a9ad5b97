"""Utilities."""

from . import debug, event_dispatcher, experimental, internal
