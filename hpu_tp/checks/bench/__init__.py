"""`hpu-tp bench`: what hpu_tp gains on this machine."""
