"""Utilities."""

from . import debug, experimental, internal
