"""Plans and probe files: their formats, whether they fit, and the search for a plan. No torch."""
