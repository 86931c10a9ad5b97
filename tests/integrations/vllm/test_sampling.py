"""The sampling metadata that stays on the device, against the runner's own and against each request's settings."""

import collections
import copy
import dataclasses
import random
from unittest import mock

import pytest
import torch

from tools.runner.checkpoints import PROMPTS

VOCABULARY, SLOTS = 50, 6
PENALTIES = ("frequency_penalties", "presence_penalties", "repetition_penalties")
SETTINGS = {
    "temperature": [0.0, 0.5, 1.25],
    "top_p": [0.25, 0.75],
    "top_k": [3, 9],
    "frequency_penalty": [0.5, -1.0],
    "presence_penalty": [0.25, 1.5],
    "repetition_penalty": [0.5, 1.5],
    "seed": [1, 2],
    "logprobs": [0, 2],
    "allowed_token_ids": [[1, 2], [3], [2, 49]],
}


class Traffic:
    """Changes a real InputBatch as the runner does. Ids and values are few, so that they often come back."""

    def __init__(self, runner, seed):
        self.random = random.Random(seed)
        self.runner = copy.copy(runner)
        self.requests = self.runner.requests = {}
        self.batch = self.runner.input_batch = type(runner.input_batch)(
            SLOTS, 64, 64, runner.device, False, VOCABULARY, [16], [16]
        )

    def join(self, request_id):
        from vllm import SamplingParams
        from vllm_gaudi.v1.worker.hpu_input_batch import CachedRequestState

        chosen = {name: self.random.choice(values) for name, values in SETTINGS.items() if self.random.random() < 0.25}
        settings = SamplingParams(**chosen)
        settings._bad_words_token_ids = self.random.choice([None, None, [[4]], [[5, 6]]])
        prompt = self.random.choices(range(VOCABULARY), k=self.random.randint(2, 3))
        generator = object() if "seed" in chosen else None
        self.requests[request_id] = CachedRequestState(request_id, prompt, [], settings, generator, [[0]], 0, [])
        self.batch.add_request(self.requests[request_id])

    def leave(self, request_id):
        self.batch.condense([self.batch.remove_request(request_id)])

    def change(self):
        name = self.random.choice("abcdef")
        slot = self.batch.req_id_to_index.get(name)
        action = self.random.choice(["leave", "reuse", "swap", "preempt", "grow", "rest", "rest"])
        if slot is None:
            self.join(name)
        elif action == "leave" and self.batch.num_reqs > 1:
            self.leave(name)
        elif action == "reuse":
            self.leave(name)
            self.join(name)
        elif action == "swap":
            self.batch.swap_states(slot, self.random.randrange(self.batch.num_reqs))
        elif action == "preempt":
            self.leave(name)
            self.batch.add_request(self.requests[name])
        elif action == "grow":
            self.requests[name].output_token_ids.append(self.random.randrange(VOCABULARY))


def plain(metadata):
    fields = {field.name: getattr(metadata, field.name) for field in dataclasses.fields(metadata)}
    return {name: (x.dtype, x.device.type, x.tolist()) if torch.is_tensor(x) else x for name, x in fields.items()}


def own_settings(requests, padding, has_mask):
    """Stock gets these two from another request after a swap, or when it samples only a part of the batch."""
    settings = [request.sampling_params for request in requests]
    allowed = [each.allowed_token_ids or range(VOCABULARY) for each in settings + settings[:1] * padding]
    mask = [[token not in tokens for token in range(VOCABULARY)] for tokens in allowed]
    bad_words = {row: each.bad_words_token_ids for row, each in enumerate(settings) if each.bad_words_token_ids}
    return {"allowed_token_ids_mask": (torch.bool, "hpu", mask) if has_mask else None, "bad_words_token_ids": bad_words}


@torch.inference_mode()
def compare_under_traffic(worker, seed):
    from hpu_tp.integrations.vllm.speedups.sampling import SamplingInputs

    traffic, seen, kept = Traffic(worker.model_runner, seed), collections.Counter(), {}
    ours, batch, choose = SamplingInputs(traffic.runner), traffic.batch, traffic.random
    for step in range(150):
        traffic.change()
        ids = batch.req_ids[choose.randrange(batch.num_reqs) if choose.random() < 0.2 else 0 :]
        padding = choose.choice([0, 0, 0, 2])
        metadata = ours.prepare_sampling(False, ids, len(ids) + padding)
        expected = plain(type(traffic.runner)._prepare_sampling(traffic.runner, True, ids, len(ids) + padding))
        requests = [traffic.requests[name] for name in ids]
        expected |= own_settings(requests, padding, expected["allowed_token_ids_mask"] is not None)
        if expected["no_penalties"]:  # Stock passes memory that it never wrote, and the sampler does not read it.
            expected |= dict.fromkeys(PENALTIES)
        if wrong := {name: (x, expected[name]) for name, x in plain(metadata).items() if x != expected[name]}:
            return step, wrong
        tensors = {name: x for name, x in vars(metadata).items() if torch.is_tensor(x)}
        seen.update(name for name, x in tensors.items() if x is kept.get(name))
        kept = tensors
        if choose.random() < 0.2:  # As a sampler might.
            choose.choice(list(tensors.values())).unsqueeze(0).zero_()
    return set(seen)


@pytest.mark.parametrize("lazy", [True, False])
def test_every_request_gets_its_own_settings_whatever_the_batch_does(engine, lazy):
    used_again = engine(lazy=lazy).on_workers(compare_under_traffic, int(lazy))[0]
    assert used_again == {"temperature", "top_p", "top_k", "prompt_token_ids", "allowed_token_ids_mask", *PENALTIES}


def choices_of(number):
    """Settings that leave a request one token, or a few that no other request may have."""
    own = list(range(8 * number, 8 * number + 8))
    return [
        {"temperature": 0},
        {"temperature": 2, "allowed_token_ids": own},
        {"temperature": 2, "top_k": 1},
        {"temperature": 0, "allowed_token_ids": own},
        {"temperature": 2, "top_p": 1e-4},
    ][number % 5]


def serve_traffic(llm, structured):
    """Each request's number, prompt and answer. Four ids are used in turn, and the cache is full three times."""
    import numpy as np
    from vllm import SamplingParams, envs
    from vllm.v1.core.sched.output import GrammarOutput

    engine, choose = llm.llm_engine, random.Random(0)
    scheduler = engine.engine_core.engine_core.scheduler
    grammar = GrammarOutput([], np.zeros((0, 8), np.int32)) if structured else None
    waiting, running, served = list(range(15)), {}, []
    cache, shortages = scheduler.kv_cache_manager, []

    def allocate_slots(*args, allocate=cache.allocate_slots, **kwargs):
        return shortages.pop() if shortages else allocate(*args, **kwargs)

    with (
        mock.patch.object(cache, "allocate_slots", allocate_slots),
        mock.patch.object(scheduler, "_preempt_request", wraps=scheduler._preempt_request) as preempt,
        mock.patch.object(envs, "VLLM_DISABLE_REQUEST_ID_RANDOMIZATION", True, create=True),
        mock.patch.object(scheduler, "get_grammar_bitmask", lambda _: grammar),
    ):
        for step in range(200):
            if waiting and (free := sorted(set("abcd") - set(running))):
                number, prompt = waiting.pop(0), choose.choices(range(256), k=5)
                sampling = SamplingParams(**choices_of(number), max_tokens=choose.randint(3, 7), detokenize=False)
                engine.add_request(free[0], {"prompt_token_ids": prompt}, sampling)
                running[free[0]] = number, prompt
            if step in (4, 9, 14):
                shortages.append(None)
            for output in engine.step():
                if output.finished:
                    served.append((*running.pop(output.request_id), list(output.outputs[0].token_ids)))
            if not (waiting or running or scheduler.has_requests()):
                break
    return served, preempt.call_count


def allow_every_token(worker, allow):
    if allow:
        worker.model_runner.apply_grammar_bitmask = lambda *_: None
    else:
        del worker.model_runner.apply_grammar_bitmask


@pytest.mark.parametrize("structured", [False, True], ids=["plain", "beside structured output"])
def test_each_answer_follows_its_own_settings_on_the_whole_engine(engine, structured):
    """With structured output anywhere in the batch, the runner samples its prompts and decodes together."""
    served = engine(mode="safe")
    served.on_workers(allow_every_token, True)
    try:
        answers, preemptions = served.call(serve_traffic, structured)
    finally:
        served.on_workers(allow_every_token, False)

    assert preemptions == 3
    assert sorted(number for number, _, _ in answers) == list(range(15))
    by_chance = []
    for number, prompt, tokens in answers:
        allowed = choices_of(number).get("allowed_token_ids", list(range(256)))
        best = [allowed[at] for at in served.checkpoint.logprobs(prompt, tokens)[:, allowed].argmax(-1)]
        if number % 5 == 1:
            assert set(tokens) <= set(allowed)
            by_chance.append(tokens != best)
        else:
            assert tokens == best, choices_of(number)
    assert any(by_chance)


def uploads_of_a_steady_step(llm, settings):
    from vllm import SamplingParams

    def totals(worker):
        from hpu_tp.emulator import COUNTS

        return COUNTS["uploads"], COUNTS["blocking_uploads"]

    seen = []
    for tokens in (3, 3, 5):
        sampling = [SamplingParams(**each, max_tokens=tokens, detokenize=False) for each in settings]
        llm.generate([{"prompt_token_ids": prompt} for prompt in PROMPTS], sampling, use_tqdm=False)
        seen.append(torch.tensor(llm.collective_rpc(totals)))
    return ((seen[2] - 2 * seen[1] + seen[0]) / 2).tolist()


GREEDY = [{"temperature": 0}] * 2
VARIED = [{"temperature": 0.5, "top_p": 0.5, "allowed_token_ids": [1, 2]}, {"top_k": 5, "repetition_penalty": 1.5}]


@pytest.mark.parametrize(
    ("mode", "lazy", "settings", "uploads", "blocking"),
    [
        ("off", True, GREEDY, 11, 4),
        ("off", False, GREEDY, 11, 4),
        ("safe", True, GREEDY, 7, 0),
        ("safe", False, GREEDY, 7, 0),
        ("auto", True, GREEDY, 7, 0),
        ("auto", False, GREEDY, 7, 0),
        ("off", True, VARIED, 18, 8),
        ("safe", True, VARIED, 8, 0),  # With a penalty, vLLM's sampler uploads the tokens so far.
    ],
)
def test_a_steady_batch_makes_no_blocking_upload(engine, mode, lazy, settings, uploads, blocking):
    assert engine(mode=mode, lazy=lazy).call(uploads_of_a_steady_step, settings) == [[uploads, blocking]] * 2
