"""What the emulator owes to vllm-gaudi, whatever the plugin does."""

import pytest
import torch


def compiled_forms_of_a_layer(worker):
    """For each form that Dynamo has compiled: its regions, and the frames that resume after a graph break."""
    (layer,) = {
        type(module) for module in worker.get_model().modules() if type(module).__name__.endswith("DecoderLayer")
    }
    entries = torch._dynamo.eval_frame._debug_get_cache_entry_list(layer.forward.__code__)
    return {
        tuple(sum(name.startswith(kind) for name in entry.code.co_names) for kind in ("__compiled_fn", "__resume_at"))
        for entry in entries
    }


@pytest.mark.parametrize("mode", ["off", "safe"])
def test_a_compiled_decoder_layer_is_one_region_with_no_graph_break(engine, mode):
    served = engine(mode=mode, lazy=False)
    served.generate()

    assert served.on_workers(compiled_forms_of_a_layer) == [{(1, 0)}] * 2
