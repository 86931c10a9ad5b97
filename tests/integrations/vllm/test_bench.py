"""What `hpu-tp bench --vllm` does inside an engine. tests/cli/test_bench_vllm.py has the rest."""

from hpu_tp.checks.bench.vllm import facts_of, time_batch
from hpu_tp.checks.vllm_engine import Engine


def test_a_batch_is_timed_on_the_emulator_and_says_so(engine):
    def measure(llm):
        stepped = Engine(llm.llm_engine)
        stepped.max_length = 16  # So that each request takes 8 tokens.
        return facts_of(stepped), time_batch(stepped, batch=3, rounds=2)

    facts, times = engine(mode="auto").call(measure)
    assert facts.workload == "MiniMaxM2ForCausalLM, 3 layers, float32, TP 2, lazy mode"
    assert facts.source == "timed-on-CPU"
    assert (times.batch, times.mode, len(times.milliseconds)) == (3, "auto", 2)
    assert [len(tokens) for tokens in times.tokens] == [8, 8, 8]
    assert min(times.milliseconds) > 0
