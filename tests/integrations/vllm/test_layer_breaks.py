"""The runner's break after each layer, in a model whose layers end in a norm."""

import torch

from tools.runner.checkpoints import PROMPTS, TinyModel

LAYERS = 2
ENDS_IN_A_NORM = TinyModel("Glm4", layers=LAYERS, config=(("pad_token_id", None), ("attention_bias", False)))


def note_launches(worker):
    """From now on `worker.launches` has those of each forward pass."""
    from hpu_tp import bridge

    adapter = worker.model_runner.model
    forward = adapter.forward

    def noted(*args, **kwargs):
        before = bridge.launches()
        result = forward(*args, **kwargs)
        worker.launches.append(bridge.launches() - before)
        return result

    worker.launches, adapter.forward = [], noted


def launches_of_a_prompt(served):
    served.generate(PROMPTS[:1], new_tokens=1)  # The capture.
    served.on_workers(note_launches)
    served.generate(PROMPTS[:1], new_tokens=1)
    return served.on_workers(lambda worker: worker.launches[0])[0]


def test_auto_drops_it_in_decode_steps_and_keeps_it_in_prompts(own_engine):
    safe, auto = (own_engine(mode=mode, model=ENDS_IN_A_NORM) for mode in ("safe", "auto"))
    expected, answers = (served.generate(PROMPTS[:1], new_tokens=3) for served in (safe, auto))

    assert answers.error < 1e-4
    assert torch.equal(answers.logprobs, expected.logprobs)
    assert auto.decode_step().launches == 2 * LAYERS + 7
    assert safe.decode_step().launches == 5 * LAYERS + 9

    without_hooks = own_engine(mode="auto", model=ENDS_IN_A_NORM, env={"VLLM_CONFIG_HIDDEN_LAYERS": "1000"})
    assert "makes no break" in without_hooks.status["layer_breaks"].why
    assert launches_of_a_prompt(auto) == launches_of_a_prompt(without_hooks) + LAYERS


def test_one_rank_keeps_it(engine):
    assert not engine(mode="auto", tp=1).status["layer_breaks"].on


def recognised_hooks(worker):
    import functools

    import habana_frameworks.torch as htorch

    from hpu_tp.integrations.vllm.speedups.layer_breaks import LayerBreaks

    def renamed(layer, inputs, result):
        htorch.core.mark_step()

    @functools.wraps(renamed)
    def wrapped(*args):
        return renamed(*args)

    def uses_the_output(layer, inputs, result):
        htorch.core.mark_step()
        return result[0] * 2

    def makes_no_break(layer, inputs, result):
        return result

    def of_another_library(layer, inputs, result):
        htorch.core.mark_step()

    runner = worker.model_runner
    for hook in (renamed, uses_the_output, makes_no_break):
        hook.__module__ = type(runner).__module__
    part = LayerBreaks(None, None, None, runner)
    return [
        part._is_runners_break(hook) for hook in (renamed, wrapped, uses_the_output, makes_no_break, of_another_library)
    ]


def test_the_hook_is_known_by_what_it_does(engine):
    assert engine(mode="auto").on_workers(recognised_hooks)[0] == [True, True, False, False, False]
