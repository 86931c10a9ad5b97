"""The host time of a decode step in compile mode, with and without replay. benchmarks/replay/run runs it."""
