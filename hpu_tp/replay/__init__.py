"""Calls a model's compiled layers without Dynamo's guards, behind a layer of the same kind that has just passed them.

Guards read three things. What all layers share is judged in every step, by the guards of the first layer of each kind.
A call's arguments are compared by `signature`. A layer's own state is judged by its own guards, when its turn comes.
`replayer` decides which calls run guarded, `observe` sees what Dynamo ran, and `direct` runs the same without Dynamo.
"""

from hpu_tp.replay.layers import LayerVerdict
from hpu_tp.replay.replayer import Replayer, attach, replayer_of

__all__ = ["LayerVerdict", "Replayer", "attach", "replayer_of"]
