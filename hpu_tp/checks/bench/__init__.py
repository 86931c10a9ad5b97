"""`hpu-tp bench`. `figures` says what is compared, and the `rank_*` modules measure it."""
