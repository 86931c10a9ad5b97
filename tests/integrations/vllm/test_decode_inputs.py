"""Decode inputs built from arrays, against the runner's own code."""

import copy
import dataclasses
import random
import re
import types

import pytest
import torch

from tools.runner.checkpoints import TinyModel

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
    if choose.random() < 0.3:  # In place, as the runner does it.
        defragmenter.fwd_mapping_table[:] = choose.sample(range(known := choose.choice([0, 30, 50])), known)
    return runner


@torch.inference_mode()
def first_step_that_differs(worker):
    import numpy as np

    from hpu_tp.integrations.vllm.speedups.decode_inputs import DecodeInputs

    real, choose = worker.model_runner, random.Random(0)
    defragmenter = copy.copy(real.defragmenter)
    defragmenter.enabled, defragmenter.fwd_mapping_table = True, []
    ours = DecodeInputs(real)
    for step in range(200):
        runner, count = random_runner(real, defragmenter, choose), choose.randint(1, SLOTS)
        size = runner.attn_block_size
        contexts = np.array([choose.choice([size - 1, size, choose.randrange(WIDTH * size - 1)]) for _ in range(count)])
        runner.positions_cpu = torch.tensor(contexts)
        # Requests with a common prefix share blocks.
        table = torch.tensor([choose.sample(range(1, 55), WIDTH) for _ in range(SLOTS)], dtype=torch.int32)
        arguments = contexts, table, types.SimpleNamespace(scheduled_spec_decode_tokens={})

        stock = type(runner)._create_decode_input_data(runner, count, [1] * count, *arguments)
        expected = plain(stock), runner.asked.copy()
        runner.asked.clear()
        ours._runner = runner
        ours.note_moves()
        if (found := (plain(ours.create(count, *arguments)), runner.asked)) != expected:
            return step, found, expected
    return None


def test_every_input_is_the_runners_own(engine):
    assert engine().on_workers(first_step_that_differs) == [None] * 2


def as_a_later_release(change):
    from vllm_gaudi.v1.worker.hpu_model_runner import HPUModelRunner as Runner

    create = Runner._create_decode_input_data
    Runner.stock_calls = 0

    def changed(self, *args, **kwargs):
        Runner.stock_calls += 1
        inputs = create(self, *args, **kwargs)
        if change == "another type":
            inputs.position_ids = inputs.position_ids.long()
        elif change == "another exchange":
            self.get_dp_padding(1)
        return inputs

    Runner._create_decode_input_data = changed


@pytest.mark.parametrize(
    ("change", "stock_calls", "reason"),
    [
        ("only a wrapper", 2, None),
        ("another type", 7, "its position_ids is not the runner's"),
        ("another exchange", 7, "the runner exchanges more with other ranks"),
    ],
)
def test_it_is_proved_twice_and_steps_aside_from_a_runner_that_differs(own_engine, change, stock_calls, reason):
    served = own_engine(lambda: as_a_later_release(change), tp=1, model=TinyModel(layers=1))

    assert served.generate(new_tokens=8).error < 1e-4
    assert served.on_workers(lambda worker: worker.model_runner.stock_calls) == [stock_calls]
    assert re.findall(r"decode_inputs is now off, because (.*)\.", served.log) == ([reason] if reason else [])
