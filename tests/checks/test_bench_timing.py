from types import SimpleNamespace

import pytest

from hpu_tp.checks.bench import engine_timing


class Speculating:
    """An engine whose every step takes 12 ms on its own clock."""

    replica, max_length, vocab_size, now = 0, 100, 50, 0.0
    config = SimpleNamespace(
        scheduler_config=SimpleNamespace(max_num_batched_tokens=64),
        model_config=SimpleNamespace(get_diff_sampling_param=dict),
    )

    def __init__(self, lengths):
        self.busy = list(lengths)

    def add(self, *args, **kwargs):
        pass

    rewind = add

    def step(self):
        self.now += 0.012
        return [SimpleNamespace(request_id="0", outputs=[SimpleNamespace(token_ids=[0] * self.busy.pop(0))])]


def test_a_step_that_gives_several_tokens_shares_its_time_among_them(monkeypatch):
    engine = Speculating([1, 2, 3, 6, 8])
    monkeypatch.setattr(engine_timing, "time", SimpleNamespace(perf_counter=lambda: engine.now))

    assert engine_timing._decode(engine, batch=1, prompt_tokens=4, tokens=8).steps == pytest.approx([12, 4, 6])
