"""Moved to diagnosis.py."""

from hpu_tp.watchdog.diagnosis import dump

__all__ = ["dump"]
