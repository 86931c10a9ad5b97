"""HPU graphs."""

from hpu_tp.emulator.graph_cache import (
    get_user_input_tensor_list,
    input_hash,
    wrap_in_hpu_graph,
    wrap_in_hpu_graph_func,
)
from hpu_tp.emulator.graphs import HPUGraph, graph, is_current_stream_capturing
from hpu_tp.emulator.unsupported import missing_attributes

__all__ = [
    "HPUGraph",
    "get_user_input_tensor_list",
    "graph",
    "input_hash",
    "is_current_stream_capturing",
    "wrap_in_hpu_graph",
    "wrap_in_hpu_graph_func",
]
__getattr__ = missing_attributes(__name__)
