"""Calls the compiled graphs of a model's layers without Dynamo's guards, for as long as those would pass.

Guards read two things: the layer's state, which `watch` keeps an eye on, and the call's inputs, which `inputs` turns
into a key. `observe` sees what a guarded call does, `recording` repeats it, and `replayer` decides between the two.
"""

from hpu_tp.replay.layers import LayerVerdict
from hpu_tp.replay.replayer import Hints, Replayer, attach, replayer_of

__all__ = ["Hints", "LayerVerdict", "Replayer", "attach", "replayer_of"]
