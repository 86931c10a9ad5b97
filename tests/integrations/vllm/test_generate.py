"""MiniMax-M2 on the whole of vllm-gaudi, against transformers."""

import pytest
import torch

from tools.runner.checkpoints import LAYERS, PROMPTS, TinyModel

BOTH_MODES = pytest.mark.parametrize("lazy", [True, False], ids=["lazy", "compile"])
# The embedding, each layer's o_proj and MoE, and the logits.
FEWEST_COLLECTIVES = 2 * LAYERS + 2


@BOTH_MODES
@pytest.mark.parametrize("mode", ["off", "safe", "auto"])
def test_log_probabilities_are_transformers_own(engine, mode, lazy):
    served = engine(mode=mode, lazy=lazy)
    answers = served.generate()

    assert answers.tokens == served.checkpoint.tokens
    assert answers.error < 1e-4
    (line,) = served.log_line.splitlines()
    assert line.startswith(f"hpu_tp: mode {mode}, for HpuMiniMaxM2ForCausalLM at TP=2.")
    assert served.status["collectives"].on == (mode != "off")


@BOTH_MODES
def test_auto_equals_safe_bit_for_bit_in_bf16(engine, lazy):
    safe, auto = (engine(mode=mode, lazy=lazy, fp32=False) for mode in ("safe", "auto"))
    expected, answers = safe.generate(), auto.generate()

    assert auto.on_workers(lambda worker: worker.model_config.dtype) == [torch.bfloat16] * 2
    assert answers.tokens == expected.tokens
    assert torch.equal(answers.logprobs, expected.logprobs)


@pytest.mark.parametrize(
    ("mode", "launches", "collectives"),
    [
        ("off", 7 * LAYERS + 9, FEWEST_COLLECTIVES + LAYERS),
        ("safe", 4 * LAYERS + 9, FEWEST_COLLECTIVES),
        ("auto", 2 * LAYERS + 7, FEWEST_COLLECTIVES),
    ],
)
def test_the_launches_of_a_whole_lazy_decode_step(engine, mode, launches, collectives):
    assert engine(mode=mode).decode_step() == (launches, collectives)


@pytest.mark.parametrize("family", ["Llama", "Mixtral", "Qwen3Moe"])
def test_other_models_take_as_few_launches_with_no_code_of_their_own(own_engine, family):
    served = own_engine(mode="auto", model=TinyModel(family))

    assert served.generate(new_tokens=3).error < 1e-4
    assert served.decode_step() == (2 * LAYERS + 7, FEWEST_COLLECTIVES)


def compiled_graphs(worker):
    counters = torch._dynamo.utils.counters
    return counters["stats"]["unique_graphs"], dict(counters["graph_break"])


def test_the_plugin_adds_no_graph_break_and_nothing_compiles_again(engine):
    stock, served = (engine(mode=mode, lazy=False) for mode in ("off", "safe"))
    stock.generate(), served.generate()
    graphs = served.on_workers(compiled_graphs)
    served.generate()

    assert served.on_workers(compiled_graphs) == graphs
    assert set(graphs[0][1]) <= set(stock.on_workers(compiled_graphs)[0][1])


def compile_the_whole_model(worker):
    """By hand, since with VLLM_T_COMPILE_REGIONAL_COMPILATION=false vllm-gaudi refuses to generate."""

    def count_all_reduces(graph, example_inputs):
        worker.graphs.append(sum("all_reduce" in str(node.target) for node in graph.graph.nodes))
        return graph.forward

    model, worker.graphs = worker.model_runner.get_model(), []
    worker.own_forward = model.forward
    model.forward = torch.compile(model.forward, backend=count_all_reduces, fullgraph=True)


def undo_compiling(worker):
    worker.model_runner.get_model().forward = vars(worker).pop("own_forward")
    return vars(worker).pop("graphs")


def test_the_whole_model_is_one_graph(engine):
    served = engine(mode="safe", lazy=False)
    served.generate(PROMPTS[:1], new_tokens=1)  # The first call of an engine changes what the guards read.
    served.on_workers(compile_the_whole_model)
    try:
        errors = [served.generate([prompt], new_tokens=1).error for prompt in PROMPTS]
    finally:
        graphs = served.on_workers(undo_compiling)

    assert max(errors) < 1e-4
    assert graphs == [[2 * LAYERS + 1]] * 2


def test_in_compile_mode_each_all_reduce_saved_is_a_recipe_saved(engine):
    off, safe = (engine(mode=mode, lazy=False).compiled_decode_step() for mode in ("off", "safe"))

    assert off == (FEWEST_COLLECTIVES + LAYERS, 4 * LAYERS + 12, LAYERS + 6)
    assert safe == (FEWEST_COLLECTIVES, 3 * LAYERS + 12, LAYERS + 6)
