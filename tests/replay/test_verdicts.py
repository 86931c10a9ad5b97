"""What is replayed, and the reason for what is not."""

import copy
import gc
import logging
import sys
import threading
import types
import weakref

import pytest
import torch
from torch import nn

import hpu_tp
from hpu_tp.plans import gate
from hpu_tp.replay import replayer as replayer_module
from hpu_tp.replay import replayer_of
from hpu_tp.tracing import notes
from tests.replay.stacks import (
    WIDTH,
    Layer,
    Model,
    Twins,
    computing,
    forward_only,
    guard_checks,
    in_place,
    original,
    wrap,
)

CONTEXT = None


class Box:
    def __init__(self, value):
        self.value = value


def compiled_model():
    return Model([torch.compile(Layer(), backend="eager") for _ in range(2)]).eval()


@pytest.mark.parametrize("how", [wrap, in_place, forward_only])
def test_a_bucket_is_replayed_once_two_guarded_calls_agree(how):
    twins = Twins(how=how).compile()

    assert [twins.step() for _ in range(4)] == [0, 0, 2, 2]
    assert [verdict.replayed for verdict in twins.replayer.verdicts.values()] == [True, True]


@pytest.mark.skipif(torch.__version__ < "2.9", reason="it cannot count guard checks")
@pytest.mark.parametrize("depth", [1, 12])
def test_no_guard_of_a_layer_is_checked_at_any_depth(depth):
    twins, x = Twins(depth=depth).learn(), torch.randn(3, WIDTH)

    assert guard_checks(lambda: twins.twin(x)) == depth
    assert guard_checks(lambda: twins.model(x)) == 1  # That of torch's global state.


@pytest.mark.parametrize(("mode", "steps"), [("off", None), ("safe", None), ("auto", 6)])
def test_optimize_replays_in_auto_alone(mode, steps, monkeypatch):
    monkeypatch.setenv("HPU_TP_MODE", mode)
    model = compiled_model()
    names = list(model.state_dict())

    assert hpu_tp.optimize(hpu_tp.optimize(model)) is model
    for _ in range(8):
        model(torch.randn(3, WIDTH))
    assert getattr(replayer_of(model), "replayed_steps", None) == steps
    assert list(model.state_dict()) == names


def test_layers_that_are_compiled_after_optimize_and_a_copy():
    model, x = hpu_tp.optimize(Model([Layer(), Layer()]).eval(), hpu_tp.Settings(mode="auto")), torch.randn(3, WIDTH)
    expected = model(x)
    model.layers[0] = torch.compile(model.layers[0], backend="eager")
    assert all(torch.equal(model(x), expected) for _ in range(6))
    other = copy.deepcopy(model)
    other.layers[0].shift += 1

    assert not any(torch.equal(other(x), expected) for _ in range(6))
    assert torch.equal(model(x), expected)
    assert [list(replayer_of(each).verdicts) for each in (model, other)] == [["layers.0"]] * 2
    assert replayer_of(other).replayed_steps == 4


def test_an_optimized_model_can_be_compiled_whole():
    model, x = hpu_tp.optimize(Model([Layer()]).eval(), hpu_tp.Settings(mode="auto")), torch.randn(3, WIDTH)
    assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(x), model(x))


def with_a_break(self, x):
    y = self.linear(x)
    torch._dynamo.graph_break()
    return y + 1


def with_a_new_object(self, x):
    self.last = Box(x + 1)
    return x * 2


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (with_a_break, "it has a graph break"),
        (with_a_new_object, "it returns or keeps a Box, which is not a result of its graph"),
        (lambda self, x: x, "outside a compiled graph"),
    ],
    ids=["break", "new object", "no graph"],
)
def test_what_cannot_be_proved_keeps_its_guards_and_says_why_once(forward, reason, caplog):
    assert reason in Twins(computing(forward, last=None)).compile().refusal()
    named = [record.args[1] for record in caplog.records if reason in record.getMessage()]
    assert sorted(named) in (["layers.0 and 1 more"], ["layers.0", "layers.1"])


def test_a_tensor_that_only_happens_to_repeat_is_never_frozen():
    hidden = types.SimpleNamespace(bias=torch.randn(WIDTH))
    twins = Twins(computing(lambda self, x: x + hidden.bias), hints={"inert": lambda value: value is hidden})

    assert (
        twins.refusal() == "its graph takes a torch.float32 tensor of shape (4,), which it neither holds nor is given"
    )
    hidden.bias = torch.randn(WIDTH)
    twins.step()


def test_a_tensor_of_another_layer_is_no_constant():
    table = {}
    twins = Twins(computing(lambda self, x: x + table[0].shift), hints={"inert": lambda value: value is table})
    table[0] = original(twins.model.layers[0])

    assert [twins.step() for _ in range(6)][-1] == 1
    assert "neither holds nor is given" in twins.replayer.verdicts["layers.1"].reason


def test_a_result_that_is_stored_out_of_sight():
    hidden = Box(None)

    def forward(self, x):
        hidden.value = x + 1
        return x * 2

    twins = Twins(computing(forward), hints={"inert": lambda value: value is hidden})
    assert twins.refusal() == "it keeps a result of its graph in a place that replay cannot see"


def test_a_number_from_out_of_sight_must_repeat():
    hidden = types.SimpleNamespace(number=2)

    def next_inputs():
        hidden.number += 1
        return ()

    twins = Twins(
        computing(lambda self, x: x * hidden.number), hints={"inert": lambda value: value is hidden}, dynamic=True
    )
    assert twins.refusal(next_inputs) == "two calls with the same inputs did different things"


def test_a_hook_keeps_the_guards_unless_it_is_known_to_do_nothing():
    def hook(module, args, output):
        pass

    twins = Twins(depth=1)
    original(twins.model.layers[0]).register_forward_hook(hook)
    assert twins.refusal().endswith("test_verdicts.hook outside a compiled graph")

    twins = Twins(depth=1, hints={"inert": lambda value: value is hook.__code__})
    original(twins.model.layers[0]).register_forward_hook(hook)
    twins.learn()


def test_python_that_cuts_in_once_does_not_keep_the_guards(monkeypatch):
    def observe_interrupted(call, *options):
        monkeypatch.undo()
        return observe(lambda: Box(0) and call(), *options)

    twins, observe = Twins(depth=1).compile(), replayer_module.observe
    monkeypatch.setattr(replayer_module, "observe", observe_interrupted)

    assert twins.refusal(steps=1).endswith("outside a compiled graph")
    twins.learn()


def test_gradients_keep_the_guards():
    with torch.enable_grad():
        assert Twins().refusal().startswith("gradients are on")


@pytest.mark.parametrize(
    ("extra", "reason"),
    [
        (lambda: torch.eye(2).to_sparse(), "it is given a sparse or nested tensor"),
        (
            lambda: torch.ones(2).as_subclass(type("Tagged", (torch.Tensor,), {})),
            "it is given a Tagged, and not a plain",
        ),
        (lambda: bytearray(2), "it is given a bytearray, whose contents cannot be compared"),
        (lambda: [0] * 2000, "its inputs hold more than 1024 values"),
    ],
    ids=["sparse", "subclass", "opaque", "large"],
)
def test_inputs_that_have_no_key(extra, reason):
    twins, x, other = Twins(computing(lambda self, x, extra: x + 1), depth=1), torch.randn(3, WIDTH), extra()

    assert [twins.step_apart(lambda: twins.model(x, other), lambda: x + 1) for _ in range(5)] == [0] * 5
    assert twins.replayer.verdicts["layers.0"].reason.startswith(reason)


def test_inputs_that_never_repeat_take_bounded_memory(monkeypatch):
    monkeypatch.setattr(replayer_module, "_MOST_KEYS", 8)
    twins, rows = Twins(depth=1, dynamic=True), iter(range(5, 100))

    assert twins.refusal(lambda: (torch.randn(next(rows), WIDTH),), steps=20).endswith("differ at every call")
    assert sum(map(len, twins.replayer._buckets.values())) == 8


def test_state_that_keeps_changing_is_named():
    def swap_the_activation():
        twins.change(lambda layer: setattr(layer, "activation", nn.Tanh()), index=0)
        return ()

    twins = Twins()
    assert twins.refusal(swap_the_activation, steps=12) == "layers.0.activation keeps changing"
    assert twins.replayer._watch is None


def test_state_that_differs_at_each_step_becomes_an_input_and_is_not_kept():
    global CONTEXT

    def begin_step(rows=3):
        global CONTEXT
        CONTEXT = types.SimpleNamespace(bias=torch.randn(rows, WIDTH))
        return (torch.randn(rows, WIDTH),)

    twins = Twins(computing(lambda self, x: x + CONTEXT.bias), plain=True)
    past = []
    for _ in range(8):
        (x,) = begin_step()
        replayed = twins.step(x)
        past += map(weakref.ref, (x, CONTEXT.bias, twins.model(x)))
    CONTEXT = x = None
    gc.collect()

    assert replayed == 2
    assert [tensor() for tensor in past] == [None] * len(past)
    assert twins.step(*begin_step(5)) == 0


def test_writes_to_the_layer_and_to_its_inputs_are_repeated():
    def forward(self, x, cache):
        self.previous, y = x * 3, self.previous + x
        cache["keys"][self.scale % 2] = y + cache["keys"][0]
        cache["last"] = y - 1
        return y

    twins = Twins(computing(forward, previous=torch.zeros(3, WIDTH)))
    caches = [{"keys": [torch.zeros(3, WIDTH), None], "last": None} for _ in range(2)]
    for x in torch.randn(9, 3, WIDTH):
        replayed = twins.step_apart(lambda x=x: twins.model(x, caches[0]), lambda x=x: twins.twin(x, caches[1]))
        torch.testing.assert_close(caches[0]["keys"][0], caches[1]["keys"][0], rtol=0, atol=0)
        assert torch.equal(caches[0]["last"], caches[1]["last"])
    assert replayed == 2


def test_a_counter_in_a_layer_goes_on_counting():
    def forward(self, x):
        self.count += 1
        return x + self.count

    twins = Twins(computing(forward, count=0), depth=1)
    assert [twins.step() for _ in range(8)] == [0] * 8
    assert twins.model.layers[0].count == 8


def test_inputs_that_overlap_in_another_way():
    def forward(self, x, other):
        x.add_(1)
        return other * 2

    def run(model, start):
        base = torch.arange(8.0)
        return model(base[:4], base[start : start + 4])

    twins = Twins(computing(forward), depth=1, backend="aot_eager")
    steps = [twins.step_apart(lambda: run(twins.model, 1), lambda: run(twins.twin, 1)) for _ in range(5)]

    assert steps[-1] == 1
    assert twins.step_apart(lambda: run(twins.model, 2), lambda: run(twins.twin, 2)) == 0


def test_buckets_share_their_constants_and_forgetting_frees_them():
    twins = Twins(depth=1, dynamic=True)
    for rows in (5, 6, 7):
        twins.learn(lambda rows=rows: (torch.randn(rows, WIDTH),))
    recordings = [recording for bucket in twins.replayer._buckets.values() for recording in bucket.values()]
    assert (len(recordings), len({id(recording.constants) for recording in recordings})) == (3, 1)

    old = weakref.ref(twins.model.layers[0].shift)
    twins.change(lambda layer: setattr(layer, "shift", torch.randn(WIDTH)))
    del recordings
    twins.replayer.forget()
    gc.collect()
    assert old() is None


def test_a_plan_is_asked_at_every_step(monkeypatch):
    twins = Twins().learn()
    with monkeypatch.context() as patch:
        patch.setattr(gate, "replay_refusal", lambda settings: "the plan says no")
        assert twins.refusal(steps=1) == "the plan says no"
    twins.learn()


def test_a_skipped_step_keeps_the_recordings():
    skip = []
    twins = Twins(hints={"skips_step": lambda: bool(skip)}).learn()
    skip.append(True)
    assert twins.step() == 0
    skip.clear()
    assert twins.step() == 2


def test_calls_outside_the_step_and_from_other_threads_keep_their_guards():
    class Threaded(Model):
        def forward(self, x):
            outputs = []
            thread = threading.Thread(target=torch.no_grad()(lambda: outputs.append(self.layers[0](x))))
            thread.start()
            thread.join(120)
            return self.layers[1](outputs[0])

    twins = Twins(model=Threaded)
    assert [twins.step() for _ in range(5)][-1] == 1
    x = torch.randn(3, WIDTH)
    assert twins.step_apart(lambda: twins.model.layers[1](x), lambda: twins.twin.layers[1](x)) == 0


def test_a_profiler_is_left_in_place():
    def profiler(*event):
        pass

    twins = Twins()
    twins.twin(torch.randn(3, WIDTH))
    sys.setprofile(profiler := torch.compiler.disable(profiler))
    try:
        replayed = [twins.step() for _ in range(4)]
        assert sys.getprofile() is profiler
    finally:
        sys.setprofile(None)
    assert replayed == [0] * 4
    twins.learn()


def test_an_error_in_a_graph_reaches_the_caller_and_replay_goes_on():
    twins, x = Twins(computing(lambda self, x, index: x[index])), torch.randn(3, WIDTH)
    for _ in range(5):
        with pytest.raises(IndexError):
            twins.model(x, torch.tensor([0, 1, 9]))
        twins.step(x, torch.tensor([2, 0, 1]))

    assert sys.getprofile() is None
    assert twins.step(x, torch.tensor([2, 0, 1])) == 2


@pytest.mark.parametrize("broken", ["Watch", "record"])
def test_an_error_in_replay_itself_costs_no_step(broken, monkeypatch, caplog):
    monkeypatch.setattr(replayer_module, broken, lambda *args: 1 / 0)

    assert "raised ZeroDivisionError" in Twins().refusal()
    assert [record.levelno for record in caplog.records if record.name == "hpu_tp"] == [logging.ERROR]


def test_a_recording_of_the_program_hears_of_verdicts_and_steps(monkeypatch):
    heard = []
    listener = types.SimpleNamespace(replay_verdict=lambda *note: heard.append(note[:2]), replayed_regions=heard.append)
    monkeypatch.setattr(notes, "listeners", [listener])
    Twins().compile().learn()

    assert heard == [("layers.0", True), ("layers.1", True), 2, 2, 2, 2]
