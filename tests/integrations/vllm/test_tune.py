"""`hpu-tp tune --vllm` on the whole runner, and servers that follow its plans."""

import subprocess

import pytest

from hpu_tp.plans.plan_file import load_plan
from tools.runner.checkpoints import TinyModel
from tools.runner.engines import EMULATE_VLLM

FEW_BUCKETS = {"max_model_len": 192, "max_num_batched_tokens": 128, "max_num_seqs": 4, "enable_prefix_caching": True}
FEWEST_BUCKETS = FEW_BUCKETS | {"max_model_len": 128, "max_num_seqs": 1}


def tune(rig, folder, model, *options, tp=2, buckets=FEW_BUCKETS, **variables):
    limits = [f"--{name}={value}" for name, value in buckets.items() if name.startswith("max")]
    engine_options = ["-tp", str(tp), "--dtype", "float32", *limits]
    command = ["hpu-tp", "tune", "--repeats", "1", *options, "--vllm", model, "--", *engine_options]
    env = rig.env | {"HPU_EMULATOR_FP32": "1", "HF_HUB_OFFLINE": "1", **variables}
    return subprocess.run([EMULATE_VLLM, *command], cwd=folder, env=env, capture_output=True, text=True, timeout=1100)


def test_a_fault_that_moves_no_token_is_pinned_and_the_plan_then_serves(rig, own_engine, tmp_path):
    model = TinyModel(layers=2)
    # Start-up has 26 all-reduces: the worker's own, and those of our checks. Then each step has one for the embedding,
    # and in each layer one for the q/k norm, the attention's output and the experts'. The 29th is an attention's.
    fault = {"HPU_EMULATOR_FAULTS": "wrong=1 period=7 error=0.002"}
    done = tune(rig, tmp_path, rig.checkpoint(model).path, PT_HPU_LAZY_MODE="1", HPU_TP_QK_NORM="fused", **fault)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "This starts vLLM twice" in done.stderr
    assert done.stderr.count("Starting vLLM") == 2
    assert "Running the baseline again: 2/4" in done.stderr
    plan = load_plan(tmp_path / "plan.json")
    [pinned] = plan.sites.keys() - plan.relaxed
    assert (pinned, len(plan.sites)) == (list(plan.sites)[2], 8)
    assert pinned.startswith("linear.py:")
    # Tokens are compared first.
    assert plan.sites[pinned].evidence.startswith("without this break, the log-probabilities of greedy")

    unplanned, planned = (
        own_engine(mode="auto", qk_norm="fused", model=model, options=FEW_BUCKETS, env=fault | variables)
        for variables in ({}, {"HPU_TP_PLAN": str(tmp_path / "plan.json")})
    )
    wrong, right = unplanned.generate(), planned.generate()
    assert wrong.tokens == right.tokens == planned.checkpoint.tokens
    assert right.error < 1e-4 < wrong.error
    assert planned.decode_step().launches == unplanned.decode_step().launches + 1
    assert "falls back" not in planned.log
    assert "does not cover" not in planned.log
    assert planned.status["plan"].on and planned.status["graph_breaks"].on

    env = rig.env | {"PT_HPU_LAZY_MODE": "1", "HPU_TP_QK_NORM": "fused", "HPU_TP_PLAN": str(tmp_path / "plan.json")}
    doctor = subprocess.run([EMULATE_VLLM, "hpu-tp", "doctor"], env=env, capture_output=True, text=True, timeout=600)
    assert (doctor.returncode, "removes 7 of 8 breaks" in doctor.stdout) == (0, True), doctor.stdout


def test_in_compile_mode_the_plan_of_one_rank_approves_replay_for_its_options_only(rig, own_engine, tmp_path):
    def replayed_steps(worker):
        from hpu_tp.replay import replayer_of

        return replayer_of(worker.model_runner.get_model()).replayed_steps

    model = TinyModel(layers=3)  # The first two layers keep their guards.
    path = rig.checkpoint(model).path
    done = tune(rig, tmp_path, path, "--no-off", tp=1, buckets=FEWEST_BUCKETS, PT_HPU_LAZY_MODE="0")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stderr.count("Starting vLLM") == 1
    plan = load_plan(tmp_path / "plan.json")
    assert (plan.replays, plan.sites) == (True, {})

    setup = {
        "mode": "auto",
        "tp": 1,
        "lazy": False,
        "model": model,
        "env": {"HPU_TP_PLAN": str(tmp_path / "plan.json")},
    }
    planned = own_engine(options=FEWEST_BUCKETS, **setup)
    assert planned.generate().error < 1e-4
    assert (planned.status["replay"].on, planned.on_workers(replayed_steps)[0] > 0) == (True, True)

    other = own_engine(options=FEWEST_BUCKETS | {"max_num_seqs": 2}, **setup)
    assert other.status["plan"].why.endswith("verified with max_num_seqs=1, and this run has max_num_seqs=2")


@pytest.mark.parametrize(
    ("model", "options", "told"),
    [
        ("./gone", "-tp 2", "vLLM refuses the model ./gone"),
        (None, "-tp 2 --max-model-length 9", "unrecognized arguments: --max-model-length"),
        (None, '--speculative-config {"method":"mtp","num_speculative_tokens":1}', "vLLM refuses the model"),
    ],
)
def test_a_bad_model_or_option_is_refused_in_one_line_before_any_engine_starts(rig, model, options, told):
    def refusal(path):
        from hpu_tp.checks.verify.vllm import _check_config
        from hpu_tp.checks.vllm_engine import EngineChoice, started
        from hpu_tp.errors import InputError

        try:
            with started(EngineChoice(path, tuple(options.split())), _check_config):
                return "it started"
        except InputError as error:
            return str(error)

    fork = rig.template(lazy=True).fork({"HF_HUB_OFFLINE": "1"})
    try:
        message = fork.call(refusal, model or rig.checkpoint(TinyModel()).path)
    finally:
        fork.close()
    assert (told in message, "\n" in message) == (True, False), message
