"""Optional ways to group, overlap and narrow collectives."""
