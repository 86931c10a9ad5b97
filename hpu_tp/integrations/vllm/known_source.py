"""Tells whether a function of the runner is one that was read, before a part stands in for it."""

import hashlib
import inspect
from typing import Any

from hpu_tp.integrations.vllm.hook_points import DeclinedError
from hpu_tp.version import installed_version


def fingerprint(source: str) -> str:
    """Blank lines and lines of comment do not count."""
    lines = [line.rstrip() for line in source.splitlines() if line.strip()[:1] not in ("", "#")]
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:8]


def require_known(owner: Any, name: str, *fingerprints: str) -> Any:
    """The function of that name in a module, class or object. One that another plugin has wrapped is not known."""
    function: Any = getattr(owner, name, None)
    try:
        found = fingerprint(inspect.getsource(function.__code__))
    except (AttributeError, OSError) as error:
        raise DeclinedError(f"it finds no source for {name} in {_release()}") from error
    if found not in fingerprints:
        raise DeclinedError(f"it does not know {name} of {_release()} (fingerprint {found})")
    return function


def _release() -> str:
    version = installed_version("vllm_gaudi")
    return f"vllm-gaudi {version}" if version else "this runner"
