"""Explains traces in the light of a probe: with its launch cost, and without the rules that it contradicts."""

from hpu_tp.analysis import events as ev
from hpu_tp.analysis.explain import PUBLISHED_COST, Explanation, LaunchCost, explain
from hpu_tp.analysis.rules import RULES
from hpu_tp.plans.probe_file import Probe
from hpu_tp.version import is_emulated


def explain_with_probe(traces: list[ev.Trace], isolate_bytes: int, probe: Probe) -> Explanation:
    """Contradictions count whatever the probe's stack, since they only ever keep a break."""
    distrusted = probe.contradicted_rules
    if not probe.isolation_holds:
        distrusted |= {name for name, rule in RULES.items() if rule.verdict == "isolate"}
    cost = _launch_cost(probe, traces[0].stack) if traces else PUBLISHED_COST
    return explain(traces, isolate_bytes, cost, distrusted)


def caveats(probe: Probe, stack: ev.Stack) -> list[str]:
    found = []
    if probe.emulated and not is_emulated(stack.bridge_version):
        found.append("The probe is of the emulator, so its times are not used: run hpu-tp probe on the device.")
    elif probe.stack != stack:
        found.append("The probe is of another bridge or other flags than this run's, so it may not apply.")
    if any(case.section == "launches" for case in probe.failures):
        found.append("The probe did not confirm the launch table, so predicted launches may be off.")
    return found


def _launch_cost(probe: Probe, stack: ev.Stack) -> LaunchCost:
    """A removed break saves a launch that holds either compute or only a collective."""
    times = [time for time in (probe.costs.launch_us, probe.costs.break_us) if time]
    if not times or (probe.emulated and not is_emulated(stack.bridge_version)):
        return PUBLISHED_COST
    where = "the emulator, not on a Gaudi" if probe.emulated else f"{probe.device}, bridge {probe.stack.bridge_version}"
    other = "" if probe.stack == stack else "; another stack than this run's"
    low, high = min(times), max(times)
    return LaunchCost(low, high, f"{low:g} to {high:g} us per launch (timed by hpu-tp probe on {where}{other})")
