"""HPU graphs."""

import sys

from hpu_tp.emulator import graphs, training_graphs

for name in ("ModuleCacher", "TensorPacker", "make_graphed_callables"):
    setattr(graphs, name, getattr(training_graphs, name))
sys.modules[__name__] = graphs
