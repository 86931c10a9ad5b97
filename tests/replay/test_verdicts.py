"""What is replayed, and the reason for what is not."""

import copy
import sys
import types

import pytest
import torch
from torch import nn

import hpu_tp
from hpu_tp.plans import gate
from hpu_tp.replay import replayer as replayer_module
from hpu_tp.replay import replayer_of
from hpu_tp.tracing import notes
from tests.replay.stacks import WIDTH, Layer, Model, Twins, computing, forward_only, guard_checks, in_place, wrap

AUTO = hpu_tp.Settings(mode="auto")


def compiled_model():
    return Model([torch.compile(Layer(), backend="eager") for _ in range(2)]).eval()


class WithItsOwnCall(Layer):
    def __call__(self, *args, **kwargs):
        return super().__call__(*args, **kwargs) + 1


@pytest.mark.parametrize(
    ("layer", "how"),
    [(Layer, wrap), (Layer, in_place), (Layer, forward_only), (WithItsOwnCall, wrap), (lambda: nn.Linear(4, 4), wrap)],
)
def test_layers_follow_the_first_once_two_guarded_steps_have_agreed(layer, how):
    twins = Twins(layer, how=how, depth=2)

    assert [twins.step() for _ in range(4)] == [0, 0, 1, 1]
    assert [verdict.replayed for verdict in twins.replayer.verdicts.values()] == [False, True]
    assert (twins.replayer.replayed_steps, twins.replayer.steps, twins.replayer.why_not) == (2, 4, None)


@pytest.mark.skipif(torch.__version__ < "2.9", reason="it cannot count guard checks")
def test_a_step_checks_the_first_layers_guards_and_each_others_once_in_a_period():
    twins, x = Twins(depth=6, audit=8), torch.randn(3, WIDTH)

    assert [guard_checks(lambda: twins.model(x)) for _ in range(16)][8:] == [1, 2, 2, 2, 2, 2, 1, 1]


@pytest.mark.parametrize(
    ("mode", "frozen", "steps"), [("safe", True, None), ("auto", False, 0), ("auto", True, 6)], ids=str
)
def test_optimize_replays_a_frozen_model_in_auto(mode, frozen, steps, monkeypatch):
    monkeypatch.setenv("HPU_TP_MODE", mode)
    model = compiled_model()
    names = list(model.state_dict())

    assert hpu_tp.optimize(hpu_tp.optimize(model), frozen=frozen) is model
    for _ in range(8):
        model(torch.randn(3, WIDTH))
    assert getattr(replayer_of(model), "replayed_steps", None) == steps
    assert list(model.state_dict()) == names


def test_a_model_that_is_not_frozen_may_change_in_any_way():
    model, x = hpu_tp.optimize(compiled_model(), AUTO), torch.randn(3, WIDTH)
    for _ in range(5):
        model(x)
    model.layers[1].shift.data = model.layers[1].shift.data[:1]
    model.layers[1].scale = 3

    assert torch.equal(model(x), model.layers[1]._orig_mod(model.layers[0]._orig_mod(x)))
    assert replayer_of(model).why_not == "hpu_tp.optimize was not given frozen=True"
    replayer_of(model).forget()


def test_layers_that_are_compiled_after_optimize_and_a_copy():
    model, x = hpu_tp.optimize(Model([Layer(), Layer()]).eval(), AUTO, frozen=True), torch.randn(3, WIDTH)
    expected = model(x)
    assert replayer_of(model).why_not == "the model has no list of compiled layers"
    model.layers = nn.ModuleList(torch.compile(layer, backend="eager") for layer in model.layers)
    assert all(torch.equal(model(x), expected) for _ in range(6))
    other = copy.deepcopy(model)
    other.layers[1].shift += 1

    assert not any(torch.equal(other(x), expected) for _ in range(6))
    assert torch.equal(model(x), expected)
    assert [replayer_of(each).replayed_steps for each in (model, other)] == [5, 4]


def test_an_optimized_model_can_be_compiled_whole():
    model, x = hpu_tp.optimize(Model([Layer()]).eval(), AUTO, frozen=True), torch.randn(3, WIDTH)
    assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(x), model(x))


def with_a_break(self, x):
    y = self.linear(x)
    torch._dynamo.graph_break()
    return y + 1


@pytest.mark.parametrize(
    ("forward", "reason"),
    [(with_a_break, "it has a graph break"), (lambda self, x: x, "it does not begin with a compiled graph")],
    ids=["break", "no graph"],
)
def test_what_cannot_be_proved_keeps_its_guards_and_says_why_once(forward, reason, caplog):
    assert reason in Twins(computing(forward)).refusal()
    assert [record.args[1] for record in caplog.records if reason in record.getMessage()] == ["layers.0 and 2 more"]


def test_a_hook_with_a_graph_keeps_the_guards():
    def hook(module, args, output):
        return output * 2

    twins = Twins()
    twins.change(lambda layer: layer.register_forward_hook(hook))
    assert twins.refusal().endswith("a hook that computes")


def test_a_step_counts_as_replayed_only_if_most_layers_were():
    twins = Twins(depth=7, dynamic=False)
    scales = iter([2, 2, 3, 4, 5, 6, 7] * 2)
    twins.change(lambda layer: setattr(layer, "scale", next(scales)))

    assert [twins.step() for _ in range(5)][-1] == 1
    assert twins.replayer.replayed_steps == 0
    assert "no earlier layer runs the same compiled code" in twins.replayer.why_not


def test_layers_that_no_step_calls_do_not_count_against_replay(monkeypatch):
    twins = Twins()
    twins.model.tower = nn.ModuleList(torch.compile(Layer(), backend="eager") for _ in range(8))
    with monkeypatch.context() as patch:
        patch.setattr(gate, "replay_refusal", lambda settings: "the plan says no")
        twins.step()

    assert twins.learn().replayer.why_not is None


def test_gradients_keep_the_guards():
    with torch.inference_mode(False), torch.enable_grad():
        assert Twins().refusal().startswith("gradients are on")


def test_an_audit_period_of_one_replays_nothing():
    assert Twins(audit=1).refusal().startswith("HPU_TP_REPLAY_AUDIT=1")


def test_a_torch_that_lacks_a_name(monkeypatch):
    monkeypatch.delattr(torch._C._dynamo.eval_frame, "_debug_get_cache_entry_list")
    assert Twins().refusal().endswith("lacks _C._dynamo.eval_frame._debug_get_cache_entry_list")


def test_a_plan_is_asked_at_every_step(monkeypatch):
    twins = Twins().learn()
    with monkeypatch.context() as patch:
        patch.setattr(gate, "replay_refusal", lambda settings: "the plan says no")
        assert (twins.step(), twins.replayer.why_not) == (0, "the plan says no")
    assert (twins.step(), twins.replayer.why_not) == (2, None)


def test_inputs_that_never_repeat_take_bounded_memory(monkeypatch):
    monkeypatch.setattr(replayer_module, "_MOST_BUCKETS", 4)
    twins, rows = Twins(dynamic=True), iter(range(5, 100))

    assert "not yet been called three times" in twins.refusal(lambda: (torch.randn(next(rows), WIDTH),))
    assert len(twins.replayer._buckets) == 4


def test_a_profiler_is_left_in_place():
    twins = Twins()
    twins.step()
    sys.setprofile(profiler := torch.compiler.disable(lambda *event: None))
    try:
        replayed = [twins.step() for _ in range(3)]
        assert sys.getprofile() is profiler
    finally:
        sys.setprofile(None)
    assert replayed == [0] * 3
    twins.learn()


def test_a_recording_of_the_program_hears_of_verdicts_and_steps(monkeypatch):
    heard = []
    listener = types.SimpleNamespace(replay_verdict=lambda *note: heard.append(note[:2]), replayed_regions=heard.append)
    monkeypatch.setattr(notes, "listeners", [listener])
    Twins(depth=2).learn()

    assert heard == [("layers.0", False), ("layers.1", True), 1, 1, 1]
