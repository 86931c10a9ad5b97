"""Each way in which a part can be off, held to what the engine does."""

import pytest

from hpu_tp.integrations.vllm.plugin import PARTS
from tests.integrations.vllm.manual import ROOT
from tools.runner.checkpoints import LAYERS, PROMPTS, TinyModel
from tools.runner.forks import ForkFailedError


def communicator_class(worker):
    from vllm.distributed import get_tp_group

    return type(get_tp_group().device_communicator).__name__


def test_mode_off_lists_what_it_leaves_out(engine):
    served = engine(mode="off", lazy=True)
    left_out = [name for name, state in served.status.items() if state == (False, "the mode is off")]

    assert list(served.status) == [part.name for part in PARTS]
    assert left_out == [part.name for part in PARTS if not part.corrects_stock]
    assert served.on_workers(communicator_class) == ["HpuCommunicator"] * 2


@pytest.mark.parametrize("mode", ["off", "safe", "auto"])
@pytest.mark.parametrize("lazy", [True, False], ids=["lazy", "compile"])
def test_every_row_gives_a_reason(engine, mode, lazy):
    assert [name for name, state in engine(mode=mode, lazy=lazy).status.items() if not state.why] == []


def test_breaks_are_said_to_go_only_where_they_do(engine):
    safe, auto = (engine(mode=mode, lazy=True) for mode in ("safe", "auto"))

    assert safe.status["graph_breaks"] == (False, "the mode is safe")
    assert auto.status["graph_breaks"].on
    assert safe.decode_step().launches - auto.decode_step().launches >= 2 * LAYERS
    assert not engine(mode="auto", lazy=False).status["graph_breaks"].on


def test_auto_without_a_plan_is_warned_of_once(engine):
    safe, auto = (engine(mode=mode, lazy=True) for mode in ("safe", "auto"))

    assert auto.status["plan"] == (False, "HPU_TP_PLAN is not set")
    assert (safe.log.count("auto has no plan"), auto.log.count("auto has no plan")) == (0, 1)


def test_strict_stops_a_server_whose_plan_does_not_fit(own_engine):
    env = {"HPU_TP_PLAN": str(ROOT / "tests/plans/stored/plan-2.json"), "HPU_TP_STRICT": "1"}
    with pytest.raises(ForkFailedError, match=r"plan-2\.json does not fit, because it was verified"):
        own_engine(mode="auto", tp=1, model=TinyModel(layers=1), env=env)


def replayed_steps(llm):
    from vllm.v1.metrics.prometheus import get_prometheus_registry

    value = get_prometheus_registry().get_sample_value
    return value("hpu_tp_replayed_steps_total", {"rank": "0"}), value("hpu_tp_plan_holds", {"rank": "0"})


@pytest.mark.parametrize(
    ("setup", "why", "plan_holds"),
    [
        ({"options": {"enforce_eager": True}}, "enforce_eager", None),
        ({"env": {"HPU_TP_PLAN": str(ROOT / "tests/plans/stored/plan-2.json")}}, "plan-2.json does not fit", 0),
    ],
    ids=["enforce_eager", "plan"],
)
def test_replay_is_said_to_be_off_where_no_step_is_replayed(own_engine, setup, why, plan_holds):
    served = own_engine(mode="auto", lazy=False, tp=1, **setup)
    served.generate(PROMPTS[:1])

    assert (served.status["replay"].on, why in served.status["replay"].why) == (False, True)
    assert served.call(replayed_steps) == (0, plan_holds)


def add_a_part_that_fails_its_proof():
    from hpu_tp.integrations.vllm import plugin
    from hpu_tp.integrations.vllm.hook_points import surround
    from hpu_tp.integrations.vllm.parts import Part

    class Unproved(Part):
        name = "unproved"

        def after_wrapping(self):
            surround(self.runner, "sample_tokens", lambda: self.why_off or self.step_aside("it gave another result"))

    plugin.PARTS += (Unproved,)


def scrape(llm):
    from vllm.v1.metrics.prometheus import get_prometheus_registry

    value = get_prometheus_registry().get_sample_value
    return value("hpu_tp_part_on", {"rank": "0", "part": "unproved"}), value("hpu_tp_fallbacks_total", {"rank": "0"})


def test_a_part_that_steps_aside_while_serving_shows_in_the_log_and_the_metrics(own_engine):
    served = own_engine(add_a_part_that_fails_its_proof, tp=1, model=TinyModel(layers=1))
    assert served.status["collectives"] == (False, "one rank has no collectives")
    assert (served.status["unproved"].on, served.call(scrape)) == (True, (1, 0))

    served.generate(new_tokens=2)
    assert (served.status["unproved"], served.call(scrape)) == ((False, "it gave another result"), (0, 1))
