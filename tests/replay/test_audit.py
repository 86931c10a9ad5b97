"""The changes that only the audit can catch, as docs/replay.md lists them."""

import sys
import types

import pytest
import torch

from hpu_tp.plans import trial_gate
from tests.replay.stacks import WIDTH, Twins, computing

PERIOD = 8
GAIN_1 = 1
THIS_MODULE = sys.modules[__name__]
INERT = types.SimpleNamespace(gain=1)


def helper(x, gain=1):
    return x * gain


def forward(self, x):
    y = helper(x) * getattr(THIS_MODULE, f"GAIN_{self.scale - 1}") * INERT.gain
    return y * self.table.shape[0] * len(self.experts[0]) + self.shift


def make_twins(**options):
    layer = computing(forward, table=torch.ones(2, 3), experts=tuple(torch.ones(20, 2)))
    return Twins(layer, audit=PERIOD, hints={"inert": lambda value: value is INERT}, **options)


UNSEEN = {
    "shape changed in place": lambda twins, patch: twins.change(lambda layer: layer.table.t_()),
    "new data in a long tuple": lambda twins, patch: twins.change(
        lambda layer: setattr(layer.experts[0], "data", torch.ones(3))
    ),
    "computed name": lambda twins, patch: patch.setitem(globals(), "GAIN_1", 3),
    "function's code": lambda twins, patch: patch.setattr(helper, "__code__", (lambda x, gain: -x).__code__),
    "function's defaults": lambda twins, patch: patch.setattr(helper, "__defaults__", (3,)),
    "inert object": lambda twins, patch: patch.setattr(INERT, "gain", 3),
}


@pytest.mark.parametrize("name", UNSEEN)
def test_the_audit_catches_it_within_one_period_and_turns_replay_off(name, monkeypatch, caplog):
    failures = []
    monkeypatch.setattr(trial_gate, "note_replay_failure", failures.append)
    twins, x = make_twins(plain=True).learn(), torch.randn(3, WIDTH)
    stale = twins.model(x)
    UNSEEN[name](twins, monkeypatch)
    outputs = [twins.model(x) for _ in range(PERIOD)]

    if torch.equal(twins.twin(x), stale):
        pytest.skip("this torch's guards miss it too")
    assert torch.equal(outputs[0], stale)
    assert not torch.equal(outputs[-1], stale)
    assert twins.refusal().startswith("an audit found that layers.")
    assert failures == [twins.replayer.stopped]
    (line,) = [record.getMessage() for record in caplog.records if record.name == "hpu_tp"]
    assert line.startswith("hpu_tp: replay is now off, because an audit found")

    twins.replayer.restart()
    twins.learn()


@pytest.mark.parametrize("plain", [False, True])
def test_every_nth_step_runs_guarded(plain):
    twins = Twins(depth=3, audit=4, plain=plain).compile()

    assert [twins.step() for _ in range(14)] == [0, 0] + [3, 3, 3, 0] * 3
    assert (twins.replayer.audits, twins.replayer.stopped) == (3, None)


def test_a_period_of_one_replays_nothing():
    twins = Twins(audit=1).compile()
    assert [twins.step() for _ in range(8)] == [0] * 8
    assert twins.replayer.audits == 6


def test_a_compilation_for_other_inputs_drops_what_an_unseen_change_has_spoiled(monkeypatch):
    twins = make_twins().learn()
    monkeypatch.setattr(INERT, "gain", 3)
    twins.step(torch.randn(3, WIDTH).double())

    assert twins.step() == 0
    assert twins.replayer.stopped is None


def test_dynamo_may_prefer_another_graph_that_fits_too():
    def ones(rows, columns, dynamic=None):
        x = torch.ones(rows, columns)
        if dynamic is not None:
            torch._dynamo.mark_dynamic(x, dynamic)
        return x

    twins = Twins(computing(lambda self, x: x + 1), depth=1, audit=3, dynamic=False)
    twins.twin(ones(5, 4, dynamic=0))
    twins.twin(ones(3, 7, dynamic=1))
    # Both graphs fit 3 by 4. Each of the other shapes brings its own graph to the front of Dynamo's cache.
    for shape in [(5, 4), (3, 4), (3, 7), (3, 4), (5, 4), (3, 4)]:
        assert sum(twins.step(ones(*shape)) for _ in range(8))
    assert twins.replayer.stopped is None
