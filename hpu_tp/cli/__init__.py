"""The hpu-tp command."""
