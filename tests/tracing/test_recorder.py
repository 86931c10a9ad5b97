import contextlib
import weakref

import pytest
import torch
import torch.distributed as dist

import hpu_tp
from hpu_tp import bridge
from hpu_tp.tracing.live import LiveAnalysis
from hpu_tp.tracing.recorder import Recorder
from tests.ranks import run_on_ranks


def mixed_step(x, layer):
    hidden = layer(x).relu().transpose(0, 1).reshape(4, -1)
    unused = hidden.exp()
    del unused
    bridge.mark_step()
    dist.all_reduce(hidden)
    scratch = hidden * 2
    del scratch  # Only a recorder that held it would make the next break launch.
    bridge.mark_step()
    odd = (hidden[0, :3] > 0).to(torch.int8)
    gathered = torch.empty(6, dtype=torch.int8, device="hpu")
    dist.all_gather_into_tensor(gathered, odd)
    rows = [torch.empty_like(hidden) for _ in range(2)]
    dist.all_gather(rows, hidden.half().float())
    hidden[0] = torch.ones(6)
    return torch.cat([*rows, hidden]).softmax(-1)[:, 1].cpu(), gathered.cpu()


def with_and_without_recording(inference):
    torch.manual_seed(dist.get_rank())
    x, layer = torch.randn(2, 3, 4).to("hpu"), torch.nn.Linear(4, 4).requires_grad_(False).to("hpu")
    outcomes = []
    for analysis in (contextlib.nullcontext(), hpu_tp.analyze(nothing_pending=True)):
        before = bridge.launches()
        with torch.inference_mode(inference), analysis:
            values = mixed_step(x, layer)
        outcomes.append((bridge.launches() - before, [value.tolist() for value in values]))
    return outcomes, analysis.report().launches.whole_run


@pytest.mark.parametrize("inference", [False, True])
def test_recording_changes_no_launch_and_no_value(inference):
    env = {"PT_HPU_ENABLE_CACHE_METRICS": "1"}
    for (plain, recorded), predicted in run_on_ranks(with_and_without_recording, 2, inference, env=env):
        assert plain == recorded
        assert predicted == plain[0]


def survivors_and_leftover_patches():
    import habana_frameworks.torch.core as htcore

    def patched_names():
        return htcore.mark_step, type(dist.group.WORLD).allreduce, torch.hpu.HPUGraph.replay

    originals = patched_names()
    with hpu_tp.analyze():
        x = torch.ones(3, device="hpu") * 2
        view = x[1:]
        dist.all_reduce(x)
        references = [weakref.ref(x), weakref.ref(view)]
        del x, view
        survivors = sum(reference() is not None for reference in references)
    return survivors, patched_names() == originals


def test_the_recorder_holds_no_tensor_and_undoes_its_patches():
    assert run_on_ranks(survivors_and_leftover_patches, 1) == [(0, True)]


def recorded_on_the_host():
    x, events = torch.arange(6.0).view(2, 3) + dist.get_rank(), []
    recorder = Recorder(events.append, locate=lambda: 0)
    with torch.inference_mode():
        y = torch.einsum("ab,cb->ac", x, x).t().reshape(-1)
        dist.all_reduce(y)
    recorder.close()
    return y.tolist(), [(event.kind, event.on_device, event.ranks, event.sums) for event in events]


def test_host_work_passes_through_and_its_collectives_are_seen():
    inputs = [torch.arange(6.0).view(2, 3) + rank for rank in range(2)]
    expected = (sum(x @ x.T for x in inputs).flatten().tolist(), [("all_reduce", False, (0, 1), True)])
    assert run_on_ranks(recorded_on_the_host, emulate=False) == [expected, expected]


def a_name_bound_between_two_listeners():
    import habana_frameworks.torch.core as htcore

    causes = []
    with bridge.intercept_marks(causes.append):
        globals()["mark_step"] = htcore.mark_step
        with bridge.intercept_marks(lambda cause: None):
            globals()["mark_step"]()
    return causes


def test_an_imported_mark_step_is_seen_once():
    assert run_on_ranks(a_name_bound_between_two_listeners, 1) == [["mark_step"]]


def reads_in_a_capture():
    x = torch.arange(3.0).to("hpu")
    with hpu_tp.analyze(nothing_pending=True) as analysis, torch.hpu.graph(torch.hpu.HPUGraph()):
        repr(x * 2)
        torch.allclose(x * 2, x)
    findings = [finding.rule for finding in analysis.report().findings]
    before = bridge.launches()
    with hpu_tp.analyze(nothing_pending=True) as analysis:
        (x * 2).repeat_interleave(torch.tensor([1, 2, 0]).to("hpu")).cpu()
    return findings, analysis.report().launches.whole_run, bridge.launches() - before


def test_printing_comparing_and_repeating_read_on_the_host():
    env = {"PT_HPU_ENABLE_CACHE_METRICS": "1"}
    assert run_on_ranks(reads_in_a_capture, 1, env=env) == [(["host-read-in-capture"] * 2, 2, 2)]


def verdicts_live_and_afterwards(earlier):
    def prepared():
        x, other = (torch.arange(4.0).to("hpu") * factor for factor in (2, 3))
        if earlier == "nonzero":
            other.nonzero()
        elif earlier:
            gathered = torch.empty(8, device="hpu")
            return x, dist.all_gather_single(gathered, x if earlier == "gather of it" else other, async_op=True)
        return x * 2, None

    live = LiveAnalysis()
    x, _work = prepared()
    rule = live.judge(x).rule
    live.close()
    bridge.mark_step()
    with hpu_tp.analyze(nothing_pending=True) as analysis:
        x, _work = prepared()
        bridge.mark_step()
        dist.all_reduce(x)
    return [rule, *(site.rule for site in analysis.report().sites)]


def verdicts_of_each(cases):
    return {earlier: verdicts_live_and_afterwards(earlier) for earlier in cases}


def test_auto_and_the_analyzer_give_a_break_the_same_verdict():
    rules = {"": "clean-operand", "nonzero": "stage-submission"}
    rules |= {"gather of it": "flushes-collective", "gather of another": "clean-operand"}
    assert run_on_ranks(verdicts_of_each, 2, rules)[0] == {earlier: [rule] * 2 for earlier, rule in rules.items()}
