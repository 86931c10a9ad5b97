"""`hpu-tp probe`: our model of the bridge against this machine."""
