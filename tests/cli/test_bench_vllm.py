"""`hpu-tp bench --vllm`, with a stand-in for the engines. tests/integrations/vllm/test_bench.py times a real one."""

import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from hpu_tp.checks import vllm_engine
from hpu_tp.checks.bench.engine_timing import BatchTimes, EngineFacts
from hpu_tp.checks.verify.answers import Answer, as_arrays
from hpu_tp.checks.verify.resident import Results
from hpu_tp.errors import HpuTpError, InputError
from hpu_tp.settings import Settings, given_values

PLAN = str(Path(__file__).parents[1] / "plans/stored/plan-2.json")
MILLISECONDS = {"stock": [24.0, 20.0, 22.0], "safe": [11.0, 10.0, 12.0], "auto": [5.5, 4.0, 6.0]}


@pytest.fixture
def engines(monkeypatch, tmp_path):
    """`started` gets each engine's request and variables. The other fields change how the engines behave."""
    engines = SimpleNamespace(started=[], failing=None, error=HpuTpError, falls_back=False, wrong=None, wait=0.1)

    def job(_launcher, _work, request, env):
        name = env.get("HPU_TP_MODE") or "stock"
        engines.started.append((request, env))

        def finish(on_report, _deadline):
            if name == engines.failing:
                raise engines.error("no such file: /home/someone/model")
            answer = Answer.of([7, 7], [{7: -1.0, 8: -5.0 if name == engines.wrong else -2.0}] * 2, 2)
            sample = Results.of(as_arrays({"greedy request": answer}), 2, [])
            on_report(0, EngineFacts("a model", "vllm 1.0", "timed-on-Gaudi", sample, 0.1))
            mode = "safe" if name == "stock" or (name == "auto" and engines.falls_back) else name
            for batch in request.batches:
                steps = [[batch * ms - 1, batch * ms + 1] for ms in MILLISECONDS[name]]
                on_report(0, BatchTimes(batch, steps, [50.0] * 3, 10.0, engines.wait * batch, mode))

        return SimpleNamespace(finish=finish)

    monkeypatch.setattr(vllm_engine.Launcher, "job", job)
    monkeypatch.setattr(vllm_engine, "require_vllm", lambda: None)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return engines


def saved():
    return json.loads(Path("bench.json").read_text())


def test_it_gives_each_modes_time_with_its_spread(run, engines):
    status, out, err = run("bench", "--vllm", "some/model", "--", "--tensor-parallel-size", "2")
    assert status == 0
    assert "starts vLLM 3 times" in err and "without a plan" in out
    assert {request.engine for request, _ in engines.started} == {
        vllm_engine.EngineChoice("some/model", ("--tensor-parallel-size", "2"))
    }
    times, gains, p99, first_token, _ = saved()["figures"]["vllm"]["tables"]
    assert list(times["rows"]) == ["batch 1", "batch 8", "batch 32"]
    assert list(times["rows"]["batch 1"]) == ["stock", "safe", "auto"]
    assert times["rows"]["batch 8"]["stock"] == {"median": 176, "low": 168, "high": 184, "samples": 3}
    assert [gains["rows"]["batch 32"][name]["median"] for name in ("stock", "safe", "auto")] == [1, 2, 4]
    assert p99["rows"]["batch 1"]["stock"]["median"] == pytest.approx(24.9)
    assert first_token["rows"]["batch 1"]["auto"]["median"] == 50
    assert "With auto, the limit is the host at batch 1, the host at batch 8, the device at batch 32." in out
    assert not list(Path().glob("*.log"))


def test_stock_takes_no_setting_safe_no_plan_and_a_try_one_more(run, engines, monkeypatch):
    users = {"HPU_TP_PLAN": PLAN, "HPU_TP_QK_NORM": "fused", "HPU_TP_TRACE": "traces", "HPU_TP_STRICT": "1"}
    for name, text in users.items():
        monkeypatch.setenv(name, text)
    run("bench", "--vllm", "model", "--try", "HPU_TP_WIRE=bf16", "--try", "ANY=a=b")
    others = [users | env for _, env in engines.started]
    stock = others.pop(1)
    assert given_values(stock) == {}
    assert [Settings.from_env(env) for env in others] == [
        Settings(mode="safe", qk_norm="fused"),
        Settings(qk_norm="fused", plan=PLAN),
        Settings(qk_norm="fused", plan=PLAN, wire="bf16"),
        Settings(qk_norm="fused", plan=PLAN),
    ]
    assert [env.get("ANY") for env in others] == [None] * 3 + ["a=b"]
    assert list(saved()["figures"]["vllm"]["tables"][0]["rows"]["batch 1"])[-1] == "auto ANY=a=b"


@pytest.mark.parametrize(
    ("change", "note"),
    [
        ({"falls_back": True}, "auto ran as safe"),
        ({"wrong": "stock"}, "stock (wrong)"),
        ({"wrong": "auto"}, "of auto are"),
    ],
)
def test_it_says_when_times_mislead(run, engines, monkeypatch, change, note):
    monkeypatch.setenv("HPU_TP_PLAN", PLAN)
    assert note not in run("bench", "--vllm", "model")[1]
    vars(engines).update(change)
    assert note in run("bench", "--vllm", "model")[1]


@pytest.mark.parametrize("error", [HpuTpError, InputError])
def test_a_failed_engine_keeps_the_other_variants_and_no_path_is_saved(run, engines, error):
    engines.error = error
    engines.failing = "stock"
    status, out, err = run("bench", "--vllm", "model")
    assert status == 1 and "/home/someone" in err
    assert f"vLLM's log is in {next(Path.cwd().glob('*.log'))}" in err
    assert "Times as fast as safe" in out
    assert list(saved()["figures"]["vllm"]["tables"][0]["rows"]["batch 1"]) == ["safe", "auto"]
    assert "someone" not in Path("bench.json").read_text()


@pytest.mark.parametrize(("error", "status"), [(HpuTpError, 1), (InputError, 2)])
def test_it_stops_if_safe_fails(run, engines, error, status):
    engines.failing, engines.error = "safe", error
    assert run("bench", "--vllm", "model")[0] == status
    assert len(engines.started) == 1 and not Path("bench.json").exists()


def test_a_missing_plan_starts_no_engine(run, engines, monkeypatch):
    monkeypatch.setenv("HPU_TP_PLAN", "gone.json")
    status, _, err = run("bench", "--vllm", "model")
    assert (status, engines.started, "cannot read the plan" in err) == (2, [], True)


@pytest.mark.parametrize("prefix", ["", "[rank0]: ", "(Worker_TP1) ERROR 01-02 [executor.py:9] "])
def test_the_cause_of_a_failure_is_found_in_the_log(engines, prefix):
    with vllm_engine.Launcher(vllm_engine.EngineChoice("model")) as launcher:
        [log] = Path(tempfile.tempdir).glob("*.log")
        log.write_text(f'{prefix}    raise RuntimeError("no " + what)\n{prefix}RuntimeError: no buckets\n')
        assert launcher.cause_of_failure() == "vLLM failed: RuntimeError: no buckets"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--vllm", "model", "--tp", 2], "give the engine's own options after --"),
        (["--vllm", "model", "--batch", 0], "use a number from 1"),
        (["--vllm", "model", "--json", "no/folder.json"], "cannot write"),
        (["--vllm", "model", "--try", "FAST"], "give a variable as NAME=VALUE"),
        (["--vllm", "model", "--try", "HPU_TP_WIRE=thin"], "use one of native, bf16"),
        (["--vllm", "model", "--prompt-tokens", 0], "use a number from 1"),
        (["--", "--tensor-parallel-size", 2], "engine options need --vllm"),
    ],
)
def test_bad_input_starts_no_engine(run, engines, arguments, message):
    status, _, err = run("bench", *arguments)
    assert (status, engines.started) == (2, [])
    assert message in err
