"""`hpu-tp demo`: MiniMax-M2 under each variant."""
