"""scripts/check-runner and scripts/sample-model."""

import re
import subprocess

import pytest

from tests import manual
from tests.integrations.vllm.manual import ROOT
from tools.runner import command, sample
from tools.runner.cases import CASES, EngineCase, run_case
from tools.runner.checkpoints import LAYERS
from tools.runner.engines import EngineSetup


@pytest.mark.parametrize(
    ("name", "verdict", "launches", "collectives"),
    [("stock", "WRONG", 5 * LAYERS + 9, 2 * LAYERS + 2), ("safe-fused", "ok", 6 * LAYERS + 9, 3 * LAYERS + 2)],
)
def test_the_stock_model_is_wrong_and_the_default_pays_for_the_correction(rig, name, verdict, launches, collectives):
    result = run_case(rig, CASES[name])

    assert result.verdict == verdict
    assert result.detail.endswith(f", {launches} launches, {collectives} collectives")


@pytest.mark.parametrize(
    ("setup", "verdict", "cause"),
    [(EngineSetup(tp=3), "not run", "must be divisible"), (EngineSetup(qk_norm="none"), "CRASH", "HPU_TP_QK_NORM")],
)
def test_only_a_crash_that_happens_without_the_plugin_is_excused(rig, setup, verdict, cause):
    result = run_case(rig, EngineCase(setup))

    assert (result.verdict, cause in result.detail) == (verdict, True)


def test_the_page_reports_every_case():
    assert set(CASES) <= set(re.findall(r"[\w-]+", manual.section("vllm", "Releases") + manual.page("performance")))


def test_a_folder_that_holds_no_runner_is_refused(tmp_path):
    result = subprocess.run([ROOT / "scripts/check-runner", tmp_path], capture_output=True, text=True, timeout=300)

    assert result.returncode == 2
    assert "is not a checkout of vllm-gaudi or vllm-fork" in result.stderr


@pytest.mark.parametrize(
    ("main", "arguments", "message"),
    [
        (command.main, ["."], "pass a checkout of it as the second argument"),
        (command.main, ["--only", "tp3"], "choose from stock, off"),
        (sample.main, ["."], "is not empty: name a new folder"),
        (sample.main, ["vllm/platforms/hpu.py/model"], "cannot write into"),
        (sample.main, ["new", "--layers", "0"], "use 1 to 128"),
    ],
)
def test_bad_usage_exits_2_and_writes_nothing(tmp_path, monkeypatch, capsys, main, arguments, message):
    (tmp_path / "vllm/platforms").mkdir(parents=True)
    (tmp_path / "vllm/platforms/hpu.py").touch()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        main(arguments)

    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["vllm"]
