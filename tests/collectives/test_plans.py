"""Plans in force, and the agreement before the first collective."""

import logging.handlers
import os
import re
import time
import types
from pathlib import Path

import msgspec
import pytest
import torch
import torch.distributed as dist

import hpu_tp
from hpu_tp import bridge
from hpu_tp.collectives import steps
from hpu_tp.collectives.sites import current_site
from hpu_tp.collectives.stack_facts import plan_stack
from hpu_tp.plans.plan import Plan, Site
from hpu_tp.plans.plan_file import save_plan
from hpu_tp.settings import Settings
from tests.ranks import run_on_ranks


class Layers(torch.nn.Module):
    def __init__(self, comm, width=4):
        super().__init__()
        self.comm, self.scale = comm, torch.nn.Parameter(torch.arange(1.0, 5).repeat(width // 4).to("hpu"))

    def forward(self, x):
        for _ in range(4):
            x = self.comm.all_reduce(x * self.scale[:4])
        return x


LINE = f"test_plans.py:{Layers.forward.__code__.co_firstlineno + 2}"


def outcome_of(folder, name, verdicts, *, change=None, model="before", width=4, **fields):
    """The mode, launches per replay, isolating ops and warnings of four collectives under a plan of its own."""
    from hpu_tp.collectives.breaks import Breaks

    steps.optimized_models.clear()
    hpu_tp.optimize(Layers(None))
    stack = plan_stack(Settings(), {}, bridge.version(), bridge.state(), 2)
    plan = Plan(
        stack=msgspec.structs.replace(stack, **(change or {})),
        sites={f"{LINE}#{n}": Site(verdict, name, "inferred") for n, verdict in enumerate(verdicts, start=1)},
        **{"groups": ["2 ranks"], "models": list(steps.optimized_models), **fields},
    )
    steps.optimized_models.clear()
    save_plan(plan, path := Path(folder, f"{name}-{dist.get_rank()}.json"))
    logging.getLogger("hpu_tp").handlers = [log := logging.handlers.BufferingHandler(100)]

    layers = Layers(None, width)
    if model == "before":
        hpu_tp.optimize(layers)
    hpu_tp.Communicator(settings=Settings(mode="auto", plan=str(path)))
    layers.comm = hpu_tp.Communicator(settings=Settings(mode="auto", plan=str(path)))
    if model == "after":
        hpu_tp.optimize(layers)
    copies = []
    layers.comm._breaks.isolated = lambda x: copies.append(1) or Breaks.isolated(layers.comm._breaks, x)
    bridge.wrap_in_hpu_graph(layers)
    x = (torch.tensor([1.0, -2, 3, 5]) + dist.get_rank()).to("hpu")
    with torch.inference_mode(), hpu_tp.step():
        layers(x).cpu()
        before = bridge.launches()
        result = layers(x).cpu()
        launches = bridge.launches() - before
    assert torch.equal(result, torch.tensor([3.0, -3, 7, 11]) * 8 * torch.arange(1.0, 5) ** 4)
    return layers.comm.settings.mode, launches, len(copies), [record.getMessage() for record in log.buffer]


def follow_plans(folder):
    drop = ["drop"] * 4
    outcomes = {
        "all": outcome_of(folder, "all", drop),
        "after": outcome_of(folder, "after", drop, model="after"),
        "steps only": outcome_of(folder, "steps", drop, model=None, models=[]),
        "pinned": outcome_of(folder, "pinned", ["drop", "keep", "drop", "drop"]),
        "isolate": outcome_of(folder, "isolate", ["drop", "isolate", "isolate", "drop"]),
        "unknown": outcome_of(folder, "unknown", drop[:2]),
        "bridge": outcome_of(folder, "bridge", drop, change={"bridge": "1.19.0"}),
        "layout": outcome_of(folder, "layout", drop, groups=["4 ranks"]),
        "model before": outcome_of(folder, "model-before", drop, width=8),
        "model after": outcome_of(folder, "model-after", drop, width=8, model="after"),
        "no model": outcome_of(folder, "no-model", drop, model=None),
    }
    if dist.get_rank() == 1:
        os.environ["PT_HPU_MAX_ACCUM_SIZE"] = "9999"
    return {**outcomes, "flag": outcome_of(folder, "flag", drop)}


@pytest.fixture(scope="module")
def followed(tmp_path_factory):
    return run_on_ranks(
        follow_plans, 2, str(tmp_path_factory.mktemp("plans")), env={"PT_HPU_ENABLE_CACHE_METRICS": "1"}
    )


@pytest.mark.parametrize(
    ("case", "mode", "breaks", "copies", "warning"),
    [
        ("all", "auto", 0, 0, None),
        ("after", "auto", 0, 0, None),
        ("steps only", "auto", 0, 0, None),
        ("pinned", "auto", 1, 0, None),
        ("isolate", "auto", 0, 2, None),
        ("unknown", "auto", 2, 0, f"does not cover {LINE}#3"),
        ("bridge", "safe", 4, 0, "verified with bridge 1.19.0, and this run has bridge 1.19.0+emulated"),
        ("layout", "safe", 4, 0, "groups of 4 ranks"),
        ("model before", "safe", 4, 0, "this run has Layers"),
        ("model after", "auto", 4, 0, "falls back to mode safe"),
        ("no model", "auto", 4, 0, "no model has gone through hpu_tp.optimize"),
        ("flag", "safe", 4, 0, "on rank 1, it was verified with PT_HPU_MAX_ACCUM_SIZE=(unset)"),
    ],
)
def test_every_rank_removes_only_the_breaks_that_a_fitting_plan_allows(followed, case, mode, breaks, copies, warning):
    for outcomes in followed:
        *counts, warnings = outcomes[case]
        assert counts == [mode, 4 + breaks, copies]
        assert [warning in text for text in warnings] == ([True] if warning else [])


def test_a_site_is_named_by_its_line_and_its_turn_in_the_step():
    runner = types.ModuleType("vllm.distributed.parallel_state")
    exec("def all_reduce(): return site()", vars(runner))
    runner.site = current_site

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
    rank, fixture = dist.get_rank(), Path(__file__).parents[1] / "plans" / "stored" / "version-1.json"
    pair = dist.new_group([1, 2])
    edited = Path(folder, f"{rank}.json")
    edited.write_text(fixture.read_text().replace('"drop"', '"keep"'))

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
    version, hpu_tp.__version__ = hpu_tp.__version__, "0.0.1" if rank == 1 else hpu_tp.__version__
    told["version"] = attempt()
    hpu_tp.__version__ = version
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
    assert all(told["waited"] < 50 and told["local"] == told["again"] == 3 for told in met)


def test_a_subgroup_names_its_ranks_as_the_world_does(met):
    assert all("safe on rank 1; HPU_TP_MODE=off on rank 2" in told["pair"] for told in met[1:])
