"""Whatever starts ranks and judges their results."""
