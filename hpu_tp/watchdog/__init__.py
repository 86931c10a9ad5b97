"""Noticing that ranks are stuck, and saying why."""
