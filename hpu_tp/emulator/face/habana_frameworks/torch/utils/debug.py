"""The bridge's C++ side: its flags and its cache of recipes."""

import functools
import os

from hpu_tp.emulator.flags import switch


@functools.cache
def _is_enabled_lazy_collectives() -> bool:
    """Read at first use, as in the bridge, so it may disagree with the process group that was loaded."""
    return switch(os.environ, "PT_HPU_ENABLE_LAZY_COLLECTIVES", False)
