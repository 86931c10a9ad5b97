"""`hpu-tp doctor`: the effective mode, and flags that conflict."""
