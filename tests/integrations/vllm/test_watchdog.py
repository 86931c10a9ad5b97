"""HPU_TP_WATCHDOG on the whole runner. The test looks at its journals through a supervisor whose clock it moves."""

import os
import threading
import time

import pytest
import torch

from hpu_tp.watchdog import ranks, watch
from hpu_tp.watchdog.diagnosis import dump
from hpu_tp.watchdog.supervisor import Supervisor
from tests.checks.waiting import wait_for
from tools.runner import inside
from tools.runner.checkpoints import PROMPTS, TinyModel

SECONDS = 100


def hang_in(folder, *phrases):
    """Whether the ranks count as hung within 40 timeouts, once a dump would have these phrases."""
    now, deadline = 0, time.monotonic() + 120
    supervisor = Supervisor(folder, SECONDS, allow_idle=True, clock=lambda: now)
    while (text := dump("now", supervisor.examine())) and not all(phrase in text for phrase in phrases):
        assert time.monotonic() < deadline, text
        time.sleep(0.5)
    while now < 40 * SECONDS and not supervisor.is_hung():
        now += SECONDS
    return now < 40 * SECONDS


def set_traps(worker, folder):
    """While a file of its name exists, the device never finishes, or rank 1 is held up before its next step."""

    def trapped(name, function):
        path = str(folder / name)

        def held(*args):
            while os.access(path, os.F_OK):
                time.sleep(0.05)
            return function(*args)

        held.__code__ = held.__code__.replace(co_filename="/torch/device.py" if name == "device" else __file__)
        return held

    torch.hpu.Event.synchronize = trapped("device", torch.hpu.Event.synchronize)
    if worker.rank == 1:
        worker.model_runner.sample_tokens = trapped("rank", worker.model_runner.sample_tokens)
    return watch._watched.folder


def begin_to_generate(llm):
    llm.generating = threading.Thread(target=inside.generate, args=(llm, PROMPTS[:1], 1))
    llm.generating.start()


@pytest.mark.parametrize(("mode", "lazy"), [("auto", True), ("auto", False), ("off", True)])
def test_an_idle_engine_is_not_hung_and_a_stuck_one_is(own_engine, monkeypatch, tmp_path, mode, lazy):
    monkeypatch.setattr(ranks, "ANSWER_SECONDS", 60)
    served = own_engine(mode=mode, lazy=lazy, model=TinyModel(layers=1), env={"HPU_TP_WATCHDOG": "86400"})
    (folder,) = set(served.on_workers(set_traps, tmp_path))
    assert served.generate(PROMPTS[:1], 1).error < 1e-4
    assert not hang_in(folder, "no rank is out of step")

    for trap, *phrases in (
        ("device", "no rank is out of step", "another thread waits for the device", "in get_output"),
        ("rank", "rank 1 fell out of step", "rank 0: engine step at", "in held"),
    ):
        (tmp_path / trap).touch()
        served.call(begin_to_generate)
        assert hang_in(folder, *phrases)
        (tmp_path / trap).unlink()
        served.call(lambda llm: llm.generating.join(300))

    served.close()
    wait_for(lambda: not folder.exists())
