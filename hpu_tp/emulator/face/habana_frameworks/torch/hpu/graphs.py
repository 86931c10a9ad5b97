"""HPU graphs."""

import sys

from hpu_tp.emulator import graph_cache

sys.modules[__name__] = graph_cache
