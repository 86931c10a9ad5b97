"""Holds the analyzer against the emulator and eager PyTorch, one random program at a time.

`main` is the long campaign behind scripts/fuzz.
"""

import argparse
import random
import sys
import tempfile
from collections import Counter

from hpu_tp.analysis.advice import advise
from hpu_tp.analysis.simulation import simulate
from hpu_tp.settings import Settings
from tests.fuzz import programs
from tests.fuzz.eager import run_eagerly
from tests.fuzz.pair import FILE, Job, Pair
from tests.ranks import run_on_ranks

FAULTS = ("unsafe verdicts", "launches mispredicted", "wrong in auto", "harm with no finding")


def examine(pair, program, thorough):
    """Counts what happened to one program. `thorough` adds the slower checks: precision, and live `auto`."""
    expected, aliased = run_eagerly(program)
    tally = Counter(generated=1)

    def run(source, **options):
        return pair.run(Job(source, program.steps, program.inference, aliased, **options))

    def is_right(results):
        return [result.values for result in results] == expected

    if thorough:
        tally["run in auto"] += 1
        tally["wrong in auto"] += not is_right(run(programs.source_of(program, all_through_hpu_tp=True), captured=True))
    recorded = run(programs.source_of(program), traced=True)
    traces = [result.trace for result in recorded]
    simulations = [simulate(trace) for trace in traces]
    if not is_right(recorded):
        tally["harm with no finding"] += not any(simulation.hazards.found for simulation in simulations)
        return tally
    tally["right with all breaks"] += 1
    predicted = [sum(simulation.launches_by_step()) for simulation in simulations]
    tally["launches mispredicted"] += predicted != [result.launches for result in recorded]

    rulings = advise(traces, simulations, Settings().isolate_bytes).rulings
    verdicts = {line - 1: ruling.judgement.verdict for (file, line), ruling in rulings.items() if file == FILE}
    guards = {mark: call for mark in verdicts if (call := programs.guarded_by(program, mark)) is not None}
    removed = {mark for mark, verdict in verdicts.items() if verdict != "keep"}
    isolated = {programs.next_collective(program, mark) for mark, verdict in verdicts.items() if verdict == "isolate"}
    advised = run(programs.source_of(program, removed, isolated)) if removed else recorded
    tally["unsafe verdicts"] += not is_right(advised)
    tally.update({"launches before": recorded[0].launches, "launches after": advised[0].launches})
    is_same = not isolated and removed == set(guards)
    blind = advised if is_same else run(programs.source_of(program, set(guards)))
    tally["blind removal fails"] += not is_right(blind)
    for mark in guards if thorough else ():
        if is_right(run(programs.source_of(program, {mark}))):
            tally["breaks that can go"] += 1
            tally[
                "of those, removed"
                if mark in removed
                else f"of those, kept by {rulings[FILE, mark + 1].judgement.rule}"
            ] += 1
    return tally


def lead_or_follow(socket_path, lead, *arguments):
    pair = Pair(socket_path)
    if pair.rank:
        return pair.follow()
    result = lead(pair, *arguments)
    pair.dismiss()
    return result


def on_a_pair(lead, *arguments, flags=None, timeout=600):
    """Rank 0's result of `lead(pair, *arguments)`."""
    env = {"PT_HPU_ENABLE_CACHE_METRICS": "1", **(flags or {})}
    with tempfile.TemporaryDirectory() as folder:
        return run_on_ranks(lead_or_follow, 2, f"{folder}/pipe", lead, *arguments, env=env, timeout=timeout)[0]


def examine_seeds(pair, seeds, thorough_every):
    total, failures = Counter(), []
    for seed in seeds:
        program = programs.generate(random.Random(seed))
        tally = examine(pair, program, thorough=seed % thorough_every == 0)
        total.update(tally)
        failures += [f"seed {seed}: {fault}\n{programs.source_of(program)}" for fault in FAULTS if tally[fault]]
    return total, failures


def main():
    from rich.progress import Progress

    parser = argparse.ArgumentParser(description="Tests the analyzer's verdicts on random programs.")
    parser.add_argument("--programs", type=int, default=100_000, help="how many that are right with all their breaks")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the first program")
    parser.add_argument("--thorough-every", type=int, default=10, help="how often to test precision and live auto")
    options = parser.parse_args()
    total, seed, batch = Counter(), options.seed, min(1000, options.programs)
    with Progress() as progress:
        task = progress.add_task("Programs", total=options.programs)
        while total["right with all breaks"] < options.programs:
            racing = seed // batch % 2 == 1
            seeds = range(seed, seed + batch)
            tally, failures = on_a_pair(
                examine_seeds, seeds, options.thorough_every, flags={"PT_HPU_ENABLE_SFG": str(racing)}, timeout=3600
            )
            for failure in failures:
                print(f"signal-from-graph {'on' if racing else 'off'}, {failure}\n", flush=True)
            total.update(tally)
            seed += batch
            if not progress.console.is_terminal:
                print(f"{total['right with all breaks']:,} programs", file=sys.stderr, flush=True)
            progress.update(task, completed=total["right with all breaks"])
    for name, count in total.items():
        print(f"{count:>9,} {name}")
    sys.exit(1 if any(total[fault] for fault in FAULTS) else 0)
