"""What `hpu-tp verify --vllm` finds in an engine. test_tune.py runs the command on engines that are right."""

import contextlib
import os
import re
import subprocess
from pathlib import Path

import pytest

from hpu_tp.checks.verify import answers, traffic
from hpu_tp.checks.verify.first_layer import check_first_layer
from hpu_tp.checks.vllm_engine import Engine
from tests.integrations.vllm import injected
from tools.runner.checkpoints import TinyModel
from tools.runner.engines import EMULATE_VLLM, EngineSetup

SMALL = TinyModel(layers=1)


@pytest.fixture(scope="module")
def served(rig):
    options = {"skip_tokenizer_init": False, "enable_prefix_caching": True, "max_num_batched_tokens": 256}
    with contextlib.closing(rig.start(EngineSetup(tp=1, model=SMALL, options=options))) as engine:
        yield engine


def play(llm, fault=contextlib.nullcontext, *args):
    """The answers that repeat, and what the failed checks say."""
    engine = Engine(llm.llm_engine)
    run = traffic.Run(engine)
    with fault(*args):
        for scene in traffic.scenes(engine, 16):
            list(run.play(scene))
    return run.answers, " ".join(check.detail for check in run.checks(0.1) if not check.ok)


@pytest.fixture(scope="module")
def right(served):
    right_answers, failures = served.call(play)
    assert (len(right_answers), failures) == (12, "")
    return right_answers


def test_a_wrong_token_with_right_log_probabilities_is_no_near_tie(served, right):
    wrong, failures = served.call(play, injected.second_best_token)
    assert "is not the best one" in failures
    assert "which was no near tie" in answers.agreement(right, wrong, 0.1)[1]


def test_swapped_requests_show_with_and_without_another_engine(served, right):
    wrong, failures = served.call(play, injected.swapped_requests)
    assert "log-probabilities differ" in failures
    assert not answers.agreement(right, wrong, 0.3)[0]


@pytest.mark.parametrize(
    ("name", "value", "told"),
    [
        ("top_k", 0, "is outside top_k=10"),
        ("frequency_penalty", 2.0, "in the request with negative penalties"),
        ("structured_outputs", None, "in the request with a grammar"),
    ],
)
def test_an_ignored_option_shows_with_no_other_engine(served, name, value, told):
    assert told in served.call(play, injected.ignored_option, name, value)[1]


def first_layer(llm):
    return check_first_layer(Engine(llm.llm_engine))


def load_wrong_experts():
    injected.wrong_experts().start()


def test_a_wrong_range_of_experts_shows_in_mode_off(own_engine):
    options = {"enable_expert_parallel": True}
    served = own_engine(load_wrong_experts, mode="off", model=SMALL, options=options)
    check = served.call(first_layer)
    attention, experts = map(float, re.findall(r"\d\.\de.\d\d", check.detail))
    assert (check.ok, attention < 1e-4, experts > 0.5) == (False, True, True)


def test_the_first_layer_of_an_fp8_model_raises_no_false_alarm(own_engine):
    check = own_engine(tp=1, fp32=False, model=TinyModel(layers=1, fp8="block")).call(first_layer)
    assert check.ok, check.detail


def test_the_command_fails_data_parallel_replicas_that_ignore_an_option_and_names_their_log(rig, tmp_path):
    options = "-dp 2 --enable-expert-parallel --max-model-len 128 --max-num-seqs 4"
    command = ["hpu-tp", "verify", "--no-off", "--mode", "safe", "--vllm", rig.checkpoint(SMALL).path, "--"]
    path = os.pathsep.join([str(injected.as_plugin(tmp_path)), rig.env["PYTHONPATH"]])
    env = rig.env | {"PT_HPU_LAZY_MODE": "1", "PYTHONPATH": path, "INJECTED": "ignored_option safe"}
    done = subprocess.run(
        [EMULATE_VLLM, *command, *options.split()], env=env, capture_output=True, text=True, timeout=900
    )

    log = Path(re.search("vLLM's log is in (.*)", done.stderr)[1])
    text = log.read_text()
    log.unlink()
    assert "hpu_tp: mode safe" in text
    assert done.returncode == 1, done.stderr
    assert "ok      in mode safe, the first layer agrees with transformers" in done.stdout
    assert "ok      mode safe repeats itself" in done.stdout
    assert re.search("FAILED  in mode safe, each token follows .* is outside top_k=10", done.stdout)
