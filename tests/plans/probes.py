"""Made-up probes."""

from hpu_tp.analysis.events import Stack
from hpu_tp.plans.probe_file import Case, Costs, Probe

EXACT = Case("isolation", "float32", "exact", "exact", "agrees")


def made_up(*cases, bridge="1.22.0"):
    return Probe(
        device="GAUDI2",
        torch_version="2.7.1",
        world_size=2,
        stack=Stack(bridge_version=bridge),
        flags={},
        costs=Costs(launch_us=2000, break_us=1000),
        cases=list(cases or [EXACT]),
    )


def contradicting(rule, section="rules"):
    return Case(section, rule, "right", "wrong", "contradicts", (rule,))
