"""Random traffic on the whole engine, judged by transformers. scripts/check-traffic runs much more of it."""

import pytest

from tools.traffic.check import MODEL, NGRAM, OPTIONS, check
from tools.traffic.requests import Request, make_requests

SYNC = {"async_scheduling": False}


def as_in_later_releases():
    """From 0.30 the runner marks a token in flight with -1 in the request's output, and 0.33 sorts its prompts."""
    from vllm_gaudi.v1.worker.hpu_model_runner import HPUModelRunner as Runner

    sample, put_decodes_first = Runner.sample_tokens, Runner._ensure_decodes_first

    def sample_and_mark(self, grammar_output):
        output = sample(self, grammar_output)
        for name in self.input_batch.prev_req_id_to_index:
            self.requests[name].output_token_ids.append(-1)
        return output

    def sort_prompts(self, scheduler_output):
        put_decodes_first(self, scheduler_output)
        batch = self.input_batch
        for slot in range(self._get_num_decodes(scheduler_output), batch.num_reqs):
            if shorter := batch.num_computed_tokens_cpu[slot : batch.num_reqs].argmin():
                batch.swap_states(slot, slot + int(shorter))

    Runner.sample_tokens, Runner._ensure_decodes_first = sample_and_mark, sort_prompts


def test_the_corrections_do_no_harm_where_the_runner_has_made_its_own(own_engine):
    served = own_engine(as_in_later_releases, tp=1, model=MODEL, options=OPTIONS)
    faults, events = check(served, make_requests(60, seed=1))
    assert (faults, events["resumed"] > 0) == ([], True)


@pytest.mark.parametrize(
    ("mode", "lazy", "tp", "options", "count"),
    [
        pytest.param("auto", True, 2, {}, 50, id="auto-lazy"),
        pytest.param("off", True, 1, SYNC | {"logprobs_mode": "processed_logprobs"}, 60, id="off-lazy-sync"),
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


def test_the_judge_finds_stock_wrong(own_engine):
    """Only requests that stock survives, and each setting that it ignores has one to itself."""
    ignored = [{"logit_bias": {5: 9.0}}, {"min_p": 0.9, "temperature": 1}, {"frequency_penalty": -2.0}, {}]
    requests = [Request([9, 140, 33], {"temperature": 0, "max_tokens": 8} | settings) for settings in ignored]

    faults, _ = check(own_engine(mode=None, tp=1, model=MODEL, options=OPTIONS), requests)

    assert [fault.split()[1] for fault in faults] == ["0", "1", "2"]
