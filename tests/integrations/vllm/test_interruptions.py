"""Meetings of requests that are too rare for a short run of random traffic, judged in the same way."""

import random
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tools.traffic.check import MODEL, OPTIONS, check
from tools.traffic.requests import BLOCK, Request

GREEDY = {"temperature": 0, "max_tokens": 6, "logprobs": 1, "ignore_eos": True}
SMALL_CACHE = {"num_gpu_blocks_override": 4, "max_num_batched_tokens": 2 * BLOCK + 8}


def words(count, seed):
    return random.Random(seed).choices(range(250), k=count)


@pytest.fixture
def served(engine):
    return lambda **options: engine(mode="off", tp=1, model=MODEL, options=OPTIONS | options)


def test_a_prompt_does_not_read_a_prefix_that_a_later_slot_is_yet_to_write(served):
    """Two requests end together and free the first slots. Moving the decodes there then reverses the newcomers."""
    short = [Request(words(5, seed), GREEDY | {"max_tokens": tokens}) for seed, tokens in enumerate([1, 1, 6, 6])]
    writer, reader = (Request(words(BLOCK, 4) + words(9, seed), GREEDY) for seed in (5, 6))

    faults, events = check(served(max_num_seqs=4), [*short, writer, reader])

    assert (faults, events["prefix hits"]) == ([], 1)


def test_a_prompt_does_not_read_a_token_that_a_decode_of_its_step_is_yet_to_write(served):
    writer = Request(words(BLOCK - 1, 7), GREEDY | {"allowed_token_ids": [9]})
    reader = Request([*writer.prompt, 9, *words(4, 8)], GREEDY, joins_after=1)

    faults, events = check(served(async_scheduling=False), [writer, reader])

    assert (faults, events["prefix hits"]) == ([], 1)


def note_the_tokens_under_an_image(worker, start, length):
    """The runner is told of an image at that place in each prompt, only while it works out where that goes."""
    from vllm.multimodal.inputs import PlaceholderRange

    runner = worker.model_runner
    runner.is_mm_embed = runner._make_buffer(runner.max_num_tokens, dtype=torch.bool)
    runner.encoder_cache["image"] = torch.zeros(length, 1)
    image = SimpleNamespace(identifier="image", mm_position=PlaceholderRange(start, length))
    worker.covered = []

    def note(token_ids, count, scheduler_output, names):
        with mock.patch.object(runner.requests[names[0]], "mm_features", [image]):
            _, is_image = runner._gather_mm_embeddings(scheduler_output, names, total_num_scheduled_tokens=count)
        worker.covered += token_ids.cpu().flatten()[is_image.cpu()].tolist()
        return None, None

    runner._get_model_mm_inputs = note


def test_such_a_prompt_keeps_its_image_in_place(own_engine):
    served = own_engine(mode="off", tp=1, model=MODEL, options=OPTIONS | {"async_scheduling": False})
    writer = Request(words(BLOCK - 1, 7), GREEDY | {"allowed_token_ids": [9]})
    reader = Request([*writer.prompt, 9, 20, 21, 22], GREEDY, joins_after=1)
    served.on_workers(note_the_tokens_under_an_image, BLOCK + 1, 2)

    faults, events = check(served, [writer, reader])

    assert (faults, events["prefix hits"]) == ([], 1)
    assert served.on_workers(lambda worker: worker.covered) == [[21, 22]]


def test_a_request_that_is_preempted_just_after_its_prompt_keeps_its_logprobs_and_its_seed(served):
    """There are three usable blocks. The first request fills two, so its first decode takes the other's."""
    sampled = GREEDY | {"temperature": 1, "seed": 1, "prompt_logprobs": 1}
    requests = [Request(words(2 * BLOCK, 9), GREEDY), Request(words(4, 10), sampled)]

    faults, events = check(served(**SMALL_CACHE), requests)

    assert (faults, events["resumed"]) == ([], 1)


def test_prompt_logprobs_are_not_those_of_the_next_prompt_in_the_step(served):
    requests = [Request(words(20, seed), GREEDY | {"prompt_logprobs": 1}) for seed in (11, 12, 13)]
    assert check(served(max_num_seqs=4), requests).faults == []


def test_an_abort_between_two_chunks_leaves_no_prompt_logprobs_behind(served):
    """The first request's decode preempts the second in the middle of its prompt."""
    unfinished = Request(words(BLOCK, 15), GREEDY | {"prompt_logprobs": 1}, aborts_after=3)
    engine = served(**SMALL_CACHE)

    assert check(engine, [Request(words(2 * BLOCK, 14), GREEDY), unfinished]).faults == []
    assert engine.on_workers(lambda worker: worker.model_runner.input_batch.in_progress_prompt_logprobs_cpu) == [{}]
