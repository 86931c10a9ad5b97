"""HPU graphs."""

import sys

from hpu_tp.emulator import graphs

sys.modules[__name__] = graphs
