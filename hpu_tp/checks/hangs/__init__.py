"""Tells a hang from slowness, and names the rank that fell out of step."""
