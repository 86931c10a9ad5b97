"""What `hpu-tp bench --vllm` does inside an engine. tests/cli/test_bench_vllm.py has the rest."""

from hpu_tp.checks.bench.engine_timing import facts_of, time_batch
from hpu_tp.checks.bench.vllm import wrong_answers
from hpu_tp.checks.vllm_engine import Engine


def test_a_batch_is_timed_on_the_emulator_and_says_so(engine):
    def measure(llm):
        stepped = Engine(llm.llm_engine)
        stepped.max_length = 16  # So that each request takes 8 tokens.
        return facts_of(stepped, 8), time_batch(stepped, batch=3, prompt_tokens=8, rounds=2)

    facts, times = engine(mode="auto").call(measure)
    assert (
        facts.workload == "MiniMaxM2ForCausalLM, 3 layers, float32, TP 2, lazy mode, prompts of 8 tokens, temperature 1"
    )
    assert facts.source == "timed-on-CPU"
    assert (times.batch, times.mode, len(times.first_tokens)) == (3, "auto", 2)
    # The first token follows the prompt, and the second starts the clock.
    assert [len(steps) for steps in times.steps] == [6, 6]
    assert min(times.host, times.wait, *times.first_tokens) > 0


def test_stocks_answers_are_wrong_on_two_ranks_and_ours_are_not(engine):
    def sample(llm):
        return facts_of(Engine(llm.llm_engine), 100)

    found = {
        name: engine(mode=mode).call(sample) for name, mode in [("stock", None), ("safe", "safe"), ("auto", "auto")]
    }
    assert {name: "q/k norm" in why for name, why in wrong_answers(found).items()} == {"stock": True}
