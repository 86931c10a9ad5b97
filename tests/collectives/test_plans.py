"""Plans in force, and the agreement before the first collective."""

import dataclasses
import logging.handlers
import os
import re
import shutil
import sys
import tempfile
import time
import types
from pathlib import Path

import msgspec
import pytest
import torch
import torch.distributed as dist

import hpu_tp
from hpu_tp import bridge
from hpu_tp.collectives import agreement
from hpu_tp.collectives.corruption import corrupted
from hpu_tp.collectives.sites import current_call, note_model
from hpu_tp.collectives.startup import is_in_trial
from hpu_tp.plans import gate, trial_gate
from hpu_tp.plans.fit import bound
from hpu_tp.plans.plan_file import Plan, PlannedSite, ReplayApproval, save_plan
from hpu_tp.plans.trial import TRIAL_VARIABLE, Corruption, Observations, Trial
from hpu_tp.settings import Settings
from tests.ranks import run_on_ranks
from tests.replay.stacks import Twins

SOURCE = """import torch
def reduced(comm, x):
    return comm.all_reduce_donated(x)
class Layers(torch.nn.Module):
    def __init__(self, width, other_op=False, other_caller=False):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.arange(1.0, 5).repeat(width // 4).to("hpu"))
        self.other_op, self.other_caller = other_op, other_caller
    def forward(self, x):
        for number in range(4):
            x = x * self.scale[:4]
            x = x + 0 if self.other_op and number == 1 else x
            if self.other_caller and number == 2:
                x = reduced(self.comm, x)
            else:
                x = reduced(self.comm, x)
        return x
"""


def run_layers(folder, settings, *, source=SOURCE, model="before", width=4, rows=(), **options):
    """As in a new process: the mode, launches per replay, isolating ops, warnings and refusal of replay."""
    gate.models.clear()
    gate.gates.clear()
    logging.getLogger("hpu_tp").handlers = [log := logging.handlers.BufferingHandler(100)]
    (path := Path(tempfile.mkdtemp(dir=folder), "model.py")).write_bytes(source.encode())
    module = sys.modules["model"] = types.ModuleType("model")
    module.__file__ = str(path)
    exec(compile(source, path, "exec"), vars(module))
    layers = module.Layers(width, **options)
    if model == "before":
        hpu_tp.optimize(layers)
    hpu_tp.Communicator(settings=settings)
    layers.comm = hpu_tp.Communicator(settings=settings)
    if model == "after":
        hpu_tp.optimize(layers)
    copies, isolated = [], layers.comm.operands.isolated
    layers.comm.operands.isolated = lambda x: copies.append(1) or isolated(x)
    bridge.wrap_in_hpu_graph(layers)
    x = (torch.tensor([1.0, -2, 3, 5]).repeat(*rows, 1) + dist.get_rank()).to("hpu")
    with torch.inference_mode(), hpu_tp.step():
        layers(x).cpu()
        before = bridge.launches()
        result = layers(x).cpu()
        launches = bridge.launches() - before
    assert torch.equal(result.view(-1, 4)[0], torch.tensor([3.0, -3, 7, 11]) * 8 * torch.arange(1.0, 5) ** 4)
    warnings = [record.getMessage() for record in log.buffer]
    return layers.comm.mode, launches, len(copies), warnings, gate.replay_refusal(settings)


def follow_plans(folder):
    trial = Path(tempfile.mkdtemp(dir=folder))
    os.environ[TRIAL_VARIABLE] = Trial("auto", "fused", dry_run=True).begin(trial)[TRIAL_VARIABLE]
    dry_run = run_layers(folder, Settings(mode="auto"))
    seen = Observations().take(trial)
    # A variable that outlives its trial must do nothing, least of all corrupt.
    Trial("auto", "fused", corruption=Corruption(0.5)).begin(trial)
    shutil.rmtree(trial)

    def outcome(verdicts=("drop",) * 4, stack=(), fields=(), **options):
        sites = {
            name: bound(PlannedSite(verdict, "clean-operand", "inferred"), [each.call for each in calls])
            for verdict, (name, calls) in zip(verdicts, seen.sites.items(), strict=False)
        }
        plan = Plan(
            stack=msgspec.structs.replace(seen.stacks[0], **dict(stack)),
            groups=["2 ranks"],
            models=sorted(seen.models),
            sources=sorted(seen.sources),
            sites=sites,
        )
        save_plan(msgspec.structs.replace(plan, **dict(fields)), path := Path(folder, f"{dist.get_rank()}.json"))
        return run_layers(folder, Settings(mode="auto", plan=str(path)), **options)

    approved = {"replay": ReplayApproval(True, "")}
    outcomes = {
        "dry run": dry_run,
        "no plan": run_layers(folder, Settings(mode="auto")),
        "all": outcome(),
        "after": outcome(model="after"),
        "line ends": outcome(source=SOURCE.replace("\n", "\r\n")),
        "steps only": outcome(fields={"models": []}, model=None),
        "pinned": outcome(["drop", "keep", "drop", "drop"]),
        "isolate": outcome(["drop", "isolate", "isolate", "drop"]),
        "unknown": outcome(["drop"] * 2),
        "comment": outcome(source=f"# a comment\n{SOURCE}", fields=approved),
        "edited": outcome(source=SOURCE.replace("x + 0", "x - 0"), fields={"models": []}, model=None),
        "caller": outcome(other_caller=True),
        "producer": outcome(other_op=True),
        "shape": outcome(rows=[3]),
        "version 1": outcome(fields={"version": 1}),
        "bridge": outcome(stack={"bridge": "1.19.0"}),
        "device": outcome(stack={"device": "GAUDI3"}),
        "upgrade": outcome(stack={"packages": {"hpu_tp": "0.0.1"}}),
        "layout": outcome(fields={"groups": ["4 ranks"]}),
        "model before": outcome(width=8),
        "model after": outcome(width=8, model="after"),
        "no model": outcome(model=None, fields=approved),
        "replay passed": outcome(fields=approved),
        "replay failed": outcome(fields={"replay": ReplayApproval(False, "it hung")}),
    }
    if dist.get_rank() == 1:
        os.environ["PT_HPU_MAX_ACCUM_SIZE"] = "9999"
    return {**outcomes, "flag": outcome()}


@pytest.fixture(scope="module")
def followed(tmp_path_factory):
    return run_on_ranks(
        follow_plans, 2, str(tmp_path_factory.mktemp("plans")), env={"PT_HPU_ENABLE_CACHE_METRICS": "1"}
    )


@pytest.mark.parametrize(
    ("case", "mode", "breaks", "copies", "warning"),
    [
        ("dry run", "auto", 4, 0, None),
        ("no plan", "auto", 0, 0, None),
        ("all", "auto", 0, 0, None),
        ("after", "auto", 0, 0, None),
        ("line ends", "auto", 0, 0, None),
        ("steps only", "auto", 0, 0, None),
        ("pinned", "auto", 1, 0, None),
        ("isolate", "auto", 0, 2, None),
        ("unknown", "auto", 2, 0, "model.py:3#3 keeps its break"),
        ("comment", "safe", 4, 0, "model.py has changed since it was verified"),
        ("edited", "auto", 4, 0, "model.py has changed since it was verified"),
        ("caller", "auto", 1, 0, "it was verified with other callers"),
        ("producer", "auto", 1, 0, "and this one is from add"),
        ("shape", "auto", 4, 0, "verified on float32[4], and its operand is float32[3, 4]"),
        ("version 1", "safe", 4, 0, "it has format 1"),
        ("bridge", "safe", 4, 0, "verified with bridge 1.19.0, and this run has bridge 1.19.0+emulated"),
        ("device", "safe", 4, 0, "verified with device GAUDI3, and this run has device GAUDI"),
        ("upgrade", "safe", 4, 0, "verified with hpu_tp 0.0.1, and this run has hpu_tp 0."),
        ("layout", "safe", 4, 0, "groups of 4 ranks"),
        ("model before", "safe", 4, 0, "this run has Layers"),
        ("model after", "safe", 4, 0, "falls back to mode safe"),
        ("no model", "auto", 4, 0, "no model has gone through hpu_tp.optimize"),
        ("flag", "safe", 4, 0, "on rank 1, it was verified with PT_HPU_MAX_ACCUM_SIZE=(unset)"),
    ],
)
def test_every_rank_removes_only_the_breaks_that_a_fitting_plan_allows(followed, case, mode, breaks, copies, warning):
    for outcomes in followed:
        *counts, warnings, _ = outcomes[case]
        assert counts == [mode, 4 + breaks, copies]
        assert [warning in text for text in warnings] == ([True] if warning else []), warnings


@pytest.mark.parametrize(
    ("case", "refusal"),
    [
        ("no plan", None),
        ("replay passed", None),
        ("all", "does not approve replay"),
        ("replay failed", "does not approve replay (it hung)"),
        ("comment", "does not fit"),
        ("version 1", "does not fit"),
        ("no model", "no model has gone through"),
        ("dry run", "baseline"),
    ],
)
def test_with_a_plan_replay_needs_its_approval(followed, case, refusal):
    found = followed[0][case][-1]
    assert found is None if refusal is None else refusal in found


def test_a_blank_variable_does_not_make_the_working_folder_a_trial(tmp_path, monkeypatch):
    Trial("safe", "fused").begin(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(TRIAL_VARIABLE, "")
    assert not is_in_trial()
    monkeypatch.setenv(TRIAL_VARIABLE, str(tmp_path))
    assert is_in_trial()


def test_replay_waits_until_a_plan_has_been_checked():
    assert "no hpu_tp.Communicator has checked" in gate.replay_refusal(Settings(plan="plan.json"))


def corrupt_each_collective(folder):
    (trial := Path(folder, str(dist.get_rank()))).mkdir()
    os.environ.update(Trial("safe", "fused").begin(trial))
    comm = hpu_tp.Communicator()

    def collectives(x):
        ones = (comm.all_reduce(x), comm.all_gather(x), comm.reduce_scatter(x), comm.all_to_all(x))
        return [*ones, comm.broadcast(x + 0), *comm.all_reduce_many([x, -x]), *comm.all_gather_many([x, -x])]

    x = (torch.linspace(1, 2, 8).view(4, 2) * (1 + dist.get_rank())).to("hpu")
    compiled = torch.compile(collectives, backend="aot_eager")
    results = []
    for corruption in (None, Corruption(2**-10), Corruption(0.0), None):
        Trial("safe", "fused", corruption=corruption).begin(trial)
        trial_gate.switch_trial(str(trial))
        run = compiled if bridge.state() is bridge.State.EAGER else bridge.wrap_in_hpu_graph(Wrapped(collectives))
        run(x)
        results.append([y.cpu().clone() for y in run(x)])
    return results


class Wrapped(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.mark.parametrize("lazy", ["1", "0"], ids=["HPU graph", "compiled"])
def test_a_trial_corrupts_every_collective_slightly_and_only_while_it_asks(tmp_path, lazy):
    by_rank = run_on_ranks(corrupt_each_collective, 2, str(tmp_path), env={"PT_HPU_LAZY_MODE": lazy})
    for clean, wrong, harmless, again in by_rank:
        torch.testing.assert_close([harmless, again], [clean, clean], rtol=0, atol=0)
        assert all(2**-12 < ((b - a) / a).abs().max() < 2**-8 for a, b in zip(clean, wrong, strict=True))


@torch.inference_mode()
def change_a_replayed_layer(folder):
    os.environ.update(Trial("auto", "fused").begin(Path(folder)))
    hpu_tp.Communicator()
    twins = Twins(audit=8, dynamic=False).learn()
    twins.change(lambda layer: setattr(layer, "scale", 5), [2])
    for _ in range(8):
        twins.model(torch.ones(3, 4))


def test_a_trial_hears_of_replayed_steps_and_of_the_layer_that_failed_its_audit(tmp_path):
    run_on_ranks(change_a_replayed_layer, 1, str(tmp_path), env={"PT_HPU_LAZY_MODE": "0"})
    seen = Observations().take(tmp_path)
    assert seen.replayed_steps > 0
    assert seen.replay_failure == "an audit found that layers.2 had changed"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float64, torch.int32, torch.bool])
def test_the_error_is_never_lost_to_rounding(dtype):
    x = torch.tensor([3.0, 2.5, 3.5]).to(dtype)
    assert (corrupted(x, 2**-16).double() != x.double()).all()
    assert torch.equal(corrupted(x, 0.0).double(), x.double())


def test_a_model_is_known_by_the_weights_in_its_dataclasses_past_fields_that_cannot_be_read(monkeypatch):
    @dataclasses.dataclass(slots=True)
    class Record:
        head_dim: int
        unset: int = dataclasses.field(init=False)
        weight: torch.Tensor

        def __getattribute__(self, name):
            if name == "head_dim":
                raise RuntimeError("it differs by layer, as in transformers' configuration of Gemma 4")
            return object.__getattribute__(self, name)

    monkeypatch.setattr(gate, "models", [])
    model = torch.nn.Module()
    for width in (4, 4, 8):
        model.record = Record(128, torch.rand(width))
        note_model(model)

    assert len(gate.models) == 2


def test_a_site_is_named_by_its_line_and_its_turn_in_the_step():
    runner = types.ModuleType("vllm.distributed.parallel_state")
    exec("def all_reduce(): return current_call(x).site", vars(runner))
    vars(runner).update(current_call=current_call, x=torch.ones(1))

    def forward(branch):
        names = []
        for _ in range(2):
            if branch:
                runner.all_reduce()
            names.append(runner.all_reduce())
        return names

    line = f"test_plans.py:{forward.__code__.co_firstlineno + 5}"
    for branch in (False, True):
        with hpu_tp.step():
            assert forward(branch) == [f"{line}#1", f"{line}#2"]
    assert forward(False) == [line, line]


def meet(folder):
    rank, fixture = dist.get_rank(), Path(__file__).parents[1] / "plans" / "stored" / "plan-1.json"
    pair = dist.new_group([1, 2])
    edited = Path(folder, f"{rank}.json")
    edited.write_text(fixture.read_text().replace('"isolate"', '"keep"'))

    def attempt(group=None, **settings):
        try:
            return hpu_tp.Communicator(group, Settings(**settings)).all_reduce(torch.ones(1)).item()
        except hpu_tp.HpuTpError as error:
            return f"{type(error).__name__}: {error}"

    told = {
        "mode": attempt(mode="off" if rank == 1 else "safe"),
        "norm": attempt(qk_norm="split" if rank == 0 else "fused"),
        "tokens": attempt(qk_norm_tokens=8 if rank == 2 else 256),
        "plan": attempt(mode="auto", plan=str(edited if rank == 2 else fixture)),
        "unreadable": attempt(mode="auto", plan=str(Path(folder, "gone") if rank == 1 else fixture)),
        "local": attempt(start_timeout=100.0 + rank, probe=str(rank)),
        "pair": attempt(pair, mode="off" if rank == 2 else "safe") if rank else None,
    }
    version, agreement.VERSION = agreement.VERSION, "0.0.1" if rank == 1 else agreement.VERSION
    told["version"] = attempt()
    agreement.VERSION = version
    store = dist.distributed_c10d._get_default_store()
    if rank == 2:
        store.wait(["gave up"])
    start = time.monotonic()
    told["absent"] = attempt(start_timeout=60.0 if rank else 3.0)
    store.set("gave up", "")
    return {**told, "waited": time.monotonic() - start, "again": attempt()}


@pytest.fixture(scope="module")
def met(tmp_path_factory):
    return run_on_ranks(meet, 3, str(tmp_path_factory.mktemp("plans")), emulate=False)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("mode", r"HpuTpError: the ranks disagree \(HPU_TP_MODE=off on rank 1; HPU_TP_MODE=safe on ranks 0, 2\).*"),
        ("norm", r".*\(HPU_TP_QK_NORM=split on rank 0; .*"),
        ("tokens", r".*\(HPU_TP_QK_NORM_TOKENS=8 on rank 2; .*"),
        ("plan", r".*\(plan \w{12} on rank 2; plan \w{12} on ranks 0, 1\).*"),
        ("version", r".*\(hpu_tp 0.0.1 on rank 1; .*"),
        ("unreadable", r"InputError: on rank 1, cannot read the plan .*gone.*"),
        ("absent", r"HpuTpError: rank 2 did not make an hpu_tp.Communicator .*"),
    ],
)
def test_every_rank_names_the_one_that_differs(met, case, message):
    assert [bool(re.fullmatch(message, told[case])) for told in met] == [True] * 3, [told[case] for told in met]


def test_ranks_leave_together_and_can_meet_again(met):
    # Those that were there gave up after their short deadline, and not after the default of 120 s.
    assert all(told["waited"] < 50 and told["local"] == told["again"] == 3 for told in met)


def test_a_subgroup_names_its_ranks_as_the_world_does(met):
    assert all("safe on rank 1; HPU_TP_MODE=off on rank 2" in told["pair"] for told in met[1:])
