"""`hpu-tp tune`: finds the breaks that can go, and writes the plan."""
