"""hpu_tp's version, and those of other packages. It is apart from the root, which imports the modules that need it."""

import importlib.metadata

VERSION = "0.3.0"


def installed_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def is_emulated(bridge_version: str | None) -> bool:
    """For commands, to say where a result comes from. Nothing that serves may ask."""
    return (bridge_version or "").endswith("+emulated")
