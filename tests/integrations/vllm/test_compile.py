"""Compile mode, the default on a Gaudi: Dynamo traces the plugin's communicator and attention."""

import torch

from tests.integrations.vllm import bare
from tests.integrations.vllm.checkpoints import LAYERS


def compile_model(checkpoint, strategy, lengths, regional):
    """Runs an input of each length, and returns for each the collectives of the graphs that it made Dynamo compile."""
    batches = [(index % 2, length) for index, length in enumerate(lengths)]

    def use(config):
        model = bare.load(config)
        bare.use_plain_experts(model)
        graphs = []

        def backend(graph, example_inputs):
            names = [str(node.target) for node in graph.graph.nodes]
            graphs.append(sum("c10d_functional" in name and "wait" not in name for name in names))
            # Like the Gaudi's backend, aot_eager first takes the in-place ops out. It is slow on dynamic shapes.
            return graph.forward if regional else torch._dynamo.lookup_backend("aot_eager")(graph, example_inputs)

        def compiled(region):
            return torch.compile(region, backend=backend, fullgraph=True, dynamic=None)

        model.compute_logits = compiled(model.compute_logits)
        if regional:
            for index, layer in enumerate(model.model.layers):
                model.model.layers[index] = compiled(layer)
        forward = model if regional else compiled(model)

        steps = []
        for sequence, length in batches:
            graphs.clear()
            logits = model.compute_logits(forward(*bare.inputs(checkpoint.sequences[sequence][:length])))
            steps.append((logits.log_softmax(-1), list(graphs)))
        return steps

    env = {"HPU_TP_MODE": "auto", "HPU_TP_QK_NORM": strategy, "HPU_TP_QK_NORM_TOKENS": "6"}
    ranks, _ = bare.on_ranks(use, checkpoint.path, 2, env)
    for steps in ranks:
        for (sequence, length), (logprobs, _) in zip(batches, steps, strict=True):
            torch.testing.assert_close(logprobs, checkpoint.logprobs[sequence, :length], atol=1e-4, rtol=0)
    return [graphs for _, graphs in ranks[0]]


def test_layers_share_their_compiled_code_and_nothing_recompiles(checkpoint):
    long, short, *again = compile_model(checkpoint(kv_heads=2), "adaptive", [19, 5, 19, 5, 3], regional=True)

    # vLLM's first layer gets no residual, so it has a graph of its own. The last graph is the logits'.
    assert long == [3, 3, 1]
    # A second shape makes Dynamo compile for any number of tokens, here any up to the threshold.
    assert short == [2, 2, 1]
    assert again == [[], [], []]


def test_the_whole_model_is_one_graph(checkpoint):
    first, second = compile_model(checkpoint(kv_heads=2), "replicated", [19, 19], regional=False)

    assert first == [2 * LAYERS + 1, 1]
    assert second == []
