"""`hpu-tp bench --vllm`, with a stand-in for the engines. tests/integrations/vllm/test_bench.py times a real one."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from hpu_tp.checks import vllm_engine
from hpu_tp.checks.bench import vllm
from hpu_tp.errors import HpuTpError
from hpu_tp.settings import Settings

MILLISECONDS = {"off": [24.0, 20.0, 22.0], "safe": [11.0, 10.0, 12.0], "auto": [5.5, 4.0, 6.0]}


@pytest.fixture
def engines(monkeypatch):
    """`started` gets each engine's request and variables. The other fields change how the engines behave."""
    engines = SimpleNamespace(started=[], failing=None, falls_back=False, auto_token=7)

    def engine_job(_work, request, env):
        mode = env["HPU_TP_MODE"]
        engines.started.append((request, env))

        def finish(on_report, _deadline):
            if mode == engines.failing:
                raise HpuTpError("no such file: /home/someone/model")
            on_report(0, vllm.EngineFacts("a model", "vllm 1.0", "timed-on-Gaudi"))
            tokens = [[engines.auto_token if mode == "auto" else 7]]
            in_force = "safe" if mode == "auto" and engines.falls_back else mode
            for batch in request.batches:
                on_report(0, vllm.BatchTimes(batch, [batch * ms for ms in MILLISECONDS[mode]], tokens, in_force))

        return SimpleNamespace(finish=finish)

    monkeypatch.setattr(vllm, "engine_job", engine_job)
    monkeypatch.setattr(vllm_engine, "require_vllm", lambda: None)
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
    times, gains = saved()["figures"]["vllm"]["tables"]
    assert list(times["rows"]) == ["batch 1", "batch 8", "batch 32"]
    assert times["rows"]["batch 8"]["off"] == {"median": 176, "low": 168, "high": 184, "samples": 3}
    assert {mode: cell["median"] for mode, cell in gains["rows"]["batch 32"].items()} == {"safe": 2, "auto": 4}


def test_off_takes_no_setting_and_safe_no_plan(run, engines, monkeypatch):
    users = {"HPU_TP_PLAN": "plan.json", "HPU_TP_QK_NORM": "adaptive", "HPU_TP_TRACE": "traces"}
    for name, text in users.items():
        monkeypatch.setenv(name, text)
    run("bench", "--vllm", "model")
    assert [Settings.from_env(users | env) for _, env in engines.started] == [
        Settings(mode="off"),
        Settings(mode="safe", qk_norm="adaptive"),
        Settings(mode="auto", qk_norm="adaptive", plan="plan.json"),
    ]


@pytest.mark.parametrize(
    ("change", "note"), [({"falls_back": True}, "auto ran as safe"), ({"auto_token": 8}, "different tokens")]
)
def test_it_says_when_the_times_of_auto_mislead(run, engines, change, note):
    assert note not in run("bench", "--vllm", "model")[1]
    vars(engines).update(change)
    assert note in run("bench", "--vllm", "model")[1]


def test_a_failed_engine_keeps_the_other_modes_and_no_path_is_saved(run, engines):
    engines.failing = "safe"
    status, _, err = run("bench", "--vllm", "model")
    assert status == 1 and "/home/someone" in err
    assert list(saved()["figures"]["vllm"]["tables"][0]["rows"]["batch 1"]) == ["off", "auto"]
    assert "someone" not in Path("bench.json").read_text()


def test_it_stops_if_off_fails(run, engines):
    engines.failing = "off"
    assert run("bench", "--vllm", "model")[0] == 1
    assert len(engines.started) == 1 and not Path("bench.json").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--vllm", "model", "--tp", 2], "give the engine's own options after --"),
        (["--vllm", "model", "--batch", 0], "use a number from 1"),
        (["--vllm", "model", "--json", "no/folder.json"], "cannot write"),
        (["--", "--tensor-parallel-size", 2], "engine options need --vllm"),
    ],
)
def test_bad_input_starts_no_engine(run, engines, arguments, message):
    status, _, err = run("bench", *arguments)
    assert (status, engines.started) == (2, [])
    assert message in err
