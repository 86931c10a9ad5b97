"""Replay on the whole of vllm-gaudi. replay_features.py has the slower cases."""

import gc
import subprocess
import weakref

import torch

from tests.integrations.vllm.manual import ROOT
from tools.runner.checkpoints import LAYERS, PROMPTS, VOCABULARY

# The step at which each request joins, and how many tokens it asks for. The batch grows to 4, and shrinks to 1.
ARRIVALS = [(0, 12), (0, 60), (16, 10), (16, 30), (17, 14), (28, 8), (40, 6)]


def replay_state(served):
    """For each worker: its replayed steps, and the layers that it replays."""

    def read(worker):
        from hpu_tp.replay import replayer_of

        replayer = replayer_of(worker.model_runner.model.model)
        return replayer.replayed_steps, sum(verdict.replayed for verdict in replayer.verdicts.values())

    return served.on_workers(read)


def generate_with_replay(served, layers=LAYERS):
    """The first layer has no residual, and the second leads the others."""
    before = replay_state(served)
    answers = served.generate(new_tokens=12)
    for (earlier, _), (steps, replayed_layers) in zip(before, replay_state(served), strict=True):
        assert steps >= earlier + 4
        assert replayed_layers == layers - 2
    return answers


def test_auto_equals_safe_while_requests_come_and_go(engine):
    def serve(llm):
        from vllm import SamplingParams

        core, finished, sizes, step = llm.llm_engine, {}, [], 0
        while step == 0 or core.has_unfinished_requests():
            for index, (arrival, tokens) in enumerate(ARRIVALS):
                if arrival == step:
                    options = {"max_tokens": tokens, "logprobs": VOCABULARY, "detokenize": False, "ignore_eos": True}
                    # The second request grows into another block of the cache.
                    prompt = [(token * (index + 1)) % VOCABULARY for token in PROMPTS[0]] * (9 if index == 1 else 1)
                    core.add_request(str(index), {"prompt_token_ids": prompt}, SamplingParams(temperature=0, **options))
            outputs = core.step()
            finished |= {output.request_id: output.outputs[0].logprobs for output in outputs if output.finished}
            sizes.append(len(outputs))
            step += 1
        rows = [row for _, answer in sorted(finished.items()) for row in answer]
        return torch.tensor([[row[token].logprob for token in range(VOCABULARY)] for row in rows]), sizes

    safe, auto = (engine(mode=mode, lazy=False, fp32=False) for mode in ("safe", "auto"))
    before = replay_state(auto)
    (expected, _), (actual, sizes) = safe.call(serve), auto.call(serve)

    assert {1, 2, 3, 4} <= set(sizes)
    assert len(actual) == sum(tokens for _, tokens in ARRIVALS)
    assert torch.equal(actual, expected)
    for (earlier, _), (steps, _) in zip(before, replay_state(auto), strict=True):
        assert steps - earlier >= 25
    assert auto.status["replay"].on


def test_a_replayed_step_checks_no_guard_of_the_layers_that_follow(engine):
    safe, auto = (engine(mode=mode, lazy=False).compiled_decode_step() for mode in ("safe", "auto"))

    assert (auto.recipes, auto.collectives) == (safe.recipes, safe.collectives)
    assert auto.guard_checks == safe.guard_checks - (LAYERS - 2)


def test_a_warm_prompt_is_replayed(engine):
    safe, auto = (engine(mode=mode, lazy=False) for mode in ("safe", "auto"))
    for _ in range(3):
        auto.generate(PROMPTS[:1], new_tokens=1)
    before = replay_state(auto)
    other = [PROMPTS[1]]

    assert torch.equal(auto.generate(other, new_tokens=1).logprobs, safe.generate(other, new_tokens=1).logprobs)
    assert [steps for steps, _ in replay_state(auto)] == [steps + 1 for steps, _ in before]


def test_one_rank_that_forgets_stays_in_step_with_the_other(engine):
    def forget(worker):
        from hpu_tp.replay import replayer_of

        if worker.rank == 1:
            replayer_of(worker.model_runner.model.model).forget()

    served = engine(mode="auto", lazy=False)
    expected = generate_with_replay(served)
    served.on_workers(forget)
    assert torch.equal(generate_with_replay(served).logprobs, expected.logprobs)


def test_sleep_frees_the_caches_and_waking_replays_again(engine):
    def note_caches(worker):
        worker.old_caches = [weakref.ref(layer[0]) for layer in worker.model_runner.kv_caches]

    def living_caches(worker):
        gc.collect()
        return [cache() is not None for cache in vars(worker).pop("old_caches")]

    served = engine(mode="auto", lazy=False)
    expected = generate_with_replay(served)
    served.on_workers(note_caches)
    served.call(lambda llm: llm.sleep())
    living = served.on_workers(living_caches)
    served.call(lambda llm: llm.wake_up())

    assert living == [[False] * LAYERS] * 2
    assert torch.equal(generate_with_replay(served).logprobs, expected.logprobs)


def test_a_weight_that_is_replaced_behind_vllms_back(engine):
    def scale_a_norm(worker, factor):
        norm = worker.model_runner.model.model.model.layers[-1].post_attention_layernorm
        norm.weight = torch.nn.Parameter(norm.weight.data * factor, requires_grad=False)

    safe, auto = (engine(mode=mode, lazy=False) for mode in ("safe", "auto"))
    assert generate_with_replay(auto).error < 1e-4
    try:
        for served in (safe, auto):
            served.on_workers(scale_a_norm, 2)
        answers = generate_with_replay(auto)
        assert answers.error > 0.01
        assert torch.equal(answers.logprobs, safe.generate(new_tokens=12).logprobs)
    finally:
        for served in (safe, auto):
            served.on_workers(scale_a_norm, 0.5)


def test_replay_under_intels_own_backend(rig):
    options = ["--layers=4", "--experts=20", "--rounds=1", "--compare", "--only", "guarded", "replay"]
    done = subprocess.run([ROOT / "benchmarks/replay/run", *options], env=rig.env, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr[-3000:]
    assert "| guarded | 9 |" in done.stdout
    assert "| replay | 7 |" in done.stdout
    assert "replayed steps equal the guarded ones bit for bit" in done.stdout
