"""`hpu-tp verify`: a mode or a plan against its baseline."""
