"""Apart from the package's root, which imports the modules that need it."""

VERSION = "0.1.0"


def is_emulated(bridge_version: str | None) -> bool:
    """For commands, to say where a result comes from. Nothing that serves may ask."""
    return (bridge_version or "").endswith("+emulated")
