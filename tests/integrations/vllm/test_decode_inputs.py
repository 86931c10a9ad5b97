"""Decode inputs built from arrays, against the runner's own code."""

import copy
import dataclasses
import functools
import random
import types
from unittest import mock

import torch

BLOCKS, WIDTH, SLOTS = 60, 4, 6


def plain(value):
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if torch.is_tensor(value):
        return value.device.type, value.dtype, value.shape, value.stride(), value.tolist()
    return value


def random_runner(real, defragmenter, choose):
    """A copy of the runner in any state that bears on a decode step. Its `asked` lists what its peers were told."""
    runner = copy.copy(real)
    runner.asked, extra_rows, extra_blocks = [], choose.choice([0, 1, 7]), choose.choice([-1, 0, 5, 5, 5, BLOCKS])
    runner.use_contiguous_pa, runner.use_async_scheduling = choose.random() < 0.5, choose.random() < 0.5
    runner.attn_block_size, runner._PAD_BLOCK_ID, runner._max_cache_blocks = choose.choice([4, 128]), BLOCKS, BLOCKS + 1
    runner.model_config = types.SimpleNamespace(dtype=choose.choice([torch.bfloat16, torch.float32]))
    runner.bucketing_manager = types.SimpleNamespace(
        find_decode_bucket=lambda rows, blocks, *_: (rows + extra_rows, 1, blocks + extra_blocks),
        fallback_blocks_base_step=8,
    )
    padding = choose.choice([0, 0, 3])
    runner.get_dp_padding = lambda size: runner.asked.append(size) or padding
    runner._prepare_input_ids = lambda _: runner.asked.append("the last tokens")
    runner.input_ids_cpu = torch.tensor(choose.sample(range(99), 3 * SLOTS), dtype=torch.int32)
    runner.input_ids_hpu = (runner.input_ids_cpu + 100).to(runner.device)
    runner.defragmenter = choose.choice([defragmenter] * 5 + [None])
    defragmenter.enabled = choose.random() < 0.8
    if choose.random() < 0.3:  # In place, as the runner does it.
        defragmenter.fwd_mapping_table[:] = choose.sample(range(known := choose.choice([0, 30, 50])), known)
    return runner


@torch.inference_mode()
def compare_random_steps(worker):
    import numpy as np

    from hpu_tp.integrations.vllm.speedups.decode_inputs import DecodeInputs

    real, choose, left_to_stock = worker.model_runner, random.Random(0), []
    defragmenter = copy.copy(real.defragmenter)
    defragmenter.fwd_mapping_table = []
    ours = DecodeInputs(real, None)
    for step in range(200):
        runner, count = random_runner(real, defragmenter, choose), choose.randint(1, SLOTS)
        size = runner.attn_block_size
        contexts = np.array([choose.choice([size - 1, size, choose.randrange(WIDTH * size - 1)]) for _ in range(count)])
        tokens = [1] * (count - 1) + [2 if step % 20 == 0 else 1]
        runner.use_async_scheduling &= max(tokens) == 1  # Some releases fail at that.
        runner.positions_cpu = torch.tensor([*contexts, contexts[-1] + 1])
        # Requests with a common prefix share blocks.
        table = torch.tensor([choose.sample(range(1, 55), WIDTH) for _ in range(SLOTS)], dtype=torch.int32)
        arguments = count, tokens, contexts, table, types.SimpleNamespace(scheduled_spec_decode_tokens={})

        stock = functools.partial(type(runner)._create_decode_input_data, runner)
        expected = plain(stock(*arguments)), runner.asked.copy()
        runner.asked.clear()
        ours._runner, ours._stock = runner, mock.Mock(wraps=stock)
        if (found := (plain(ours.create(*arguments)), runner.asked)) != expected:
            return step, found, expected
        left_to_stock += [step] * ours._stock.call_count
    return left_to_stock


def test_every_input_is_the_runners_own(engine):
    assert engine().on_workers(compare_random_steps) == [list(range(0, 200, 20))] * 2


def steps_left_to_stock(worker):
    from hpu_tp.integrations.vllm.speedups.decode_inputs import DecodeInputs

    left = []
    for name in ("interleaved_sliding_window", "model_has_chunked_attention", "uses_mrope", "num_mamba_like_layers"):
        runner = copy.copy(worker.model_runner)
        setattr(runner, name, 1)
        left.append(DecodeInputs(runner, lambda *_: "stock").create(1, [1], None, None, object()))
    return left, type(worker.model_runner._create_decode_input_data.__self__).__name__


def test_it_serves_plain_attention_and_leaves_other_kinds_to_the_runner(engine):
    assert engine().on_workers(steps_left_to_stock) == [(["stock"] * 4, "DecodeInputs")] * 2
