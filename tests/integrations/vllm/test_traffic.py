"""Random traffic on the whole engine, judged by transformers. scripts/check-traffic runs much more of it."""

import pytest

from tools.traffic.check import MODEL, NGRAM, OPTIONS, check
from tools.traffic.requests import make_requests

SYNC = {"async_scheduling": False}


@pytest.mark.parametrize(
    ("mode", "lazy", "tp", "options", "count"),
    [
        pytest.param("auto", True, 2, {}, 80, id="auto-lazy"),
        pytest.param("off", True, 1, SYNC | {"logprobs_mode": "processed_logprobs"}, 80, id="off-lazy-sync"),
        pytest.param("safe", True, 1, NGRAM, 60, id="safe-lazy-ngram"),
        pytest.param("auto", False, 1, {}, 40, id="auto-compile"),
    ],
)
def test_every_answer_is_right(own_engine, mode, lazy, tp, options, count):
    served = own_engine(mode=mode, lazy=lazy, tp=tp, model=MODEL, options=OPTIONS | options)

    faults, events = check(served, make_requests(count, seed=count, speculating=options is NGRAM))

    assert faults == []
    assert {name for name, times in events.items() if times} >= {"resumed", "prefix hits", "chunks"}
    assert bool(events["drafts"]) == (options is NGRAM)
    assert "is now off" not in served.log
