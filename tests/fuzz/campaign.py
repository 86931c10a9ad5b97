"""Holds the analyzer against the emulator and eager PyTorch, one random program at a time.

`main` is the long campaign behind scripts/fuzz.
"""

import argparse
import json
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

from hpu_tp.analysis.advice import advise
from hpu_tp.analysis.graph_hazards import GRAPH_HAZARDS
from hpu_tp.analysis.simulation import RecordedRun
from hpu_tp.settings import Settings
from tests.fuzz import programs
from tests.fuzz.eager import run_eagerly
from tests.fuzz.pair import FILE, Job, Pair
from tests.ranks import run_on_ranks

BATCH = 1000
FAULTS = (
    "unsafe verdicts",
    "launches mispredicted",
    "wrong in auto",
    "harm with no finding",
    "false alarms about a graph",
)


def is_right_in_auto(pair, program):
    """With every collective of a plain program made through a Communicator, in a capture."""
    expected, aliased = run_eagerly(program)
    job = Job(programs.source_of(program, all_through_hpu_tp=True), program.steps, program.mode, aliased, captured=True)
    return [result.values for result in pair.run(job)] == expected


def examine(pair, program, thorough):
    """Counts what happened to one program. `thorough` also finds out which breaks could go, whatever the verdicts."""
    expected, aliased = run_eagerly(program)
    tally = Counter(generated=1)
    tally[f"under {program.mode}"] += 1
    tally["with an HPU graph"] += bool(program.body())
    tally["with functional collectives"] += any(statement.functional for statement in program.statements)

    def run(source, **options):
        return pair.run(Job(source, program.steps, program.mode, aliased, **options))

    def is_right(results):
        return [result.values for result in results] == expected

    recorded = run(programs.source_of(program), traced=True)
    traces = [result.trace for result in recorded]
    simulations = [RecordedRun(trace) for trace in traces]
    rules = {rule for simulation in simulations for rule, _ in simulation.hazards.found}
    if not is_right(recorded):
        tally["wrong as written"] += 1
        tally["harm with no finding"] += not rules
        return tally
    tally["false alarms about a graph"] += program.careful and not rules.isdisjoint(GRAPH_HAZARDS)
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
    if not thorough:
        return tally
    tally["run with the breaks deleted blindly"] += 1
    is_same = not isolated and removed == set(guards)
    blind = advised if is_same else run(programs.source_of(program, set(guards)))
    tally["blind removal fails"] += not is_right(blind)
    for mark in guards:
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


def examine_seeds(pair, seeds, thorough_every, varied=True):
    total, failures = Counter(), []
    for seed in seeds:
        plain, program = programs.generate(random.Random(seed))
        program, thorough = program if varied else plain, seed % thorough_every == 0
        tally = examine(pair, program, thorough)
        if thorough:
            tally.update({"run in auto": 1, "wrong in auto": not is_right_in_auto(pair, plain)})
        total.update(tally)
        failures += [
            f"seed {seed}, {program.steps} steps, {program.mode}: {fault}\n{programs.source_of(program)}"
            for fault in FAULTS
            if tally[fault]
        ]
    return total, failures


def main():
    parser = argparse.ArgumentParser(description="Tests the analyzer's verdicts and findings on random programs.")
    parser.add_argument("--programs", type=int, default=100_000, help="how many seeds")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the first program")
    parser.add_argument("--thorough-every", type=int, default=20, help="how often to test precision and live auto")
    parser.add_argument("--log", type=Path, help="gets a line for each batch; a later run skips the batches in it")
    options = parser.parse_args()
    logged = map(json.loads, options.log.read_text().splitlines()) if options.log and options.log.exists() else ()
    done = {range(*batch["seeds"]): batch for batch in logged}
    total, end = Counter(), options.seed + options.programs
    for first in range(options.seed, end, BATCH):
        seeds, racing = range(first, min(first + BATCH, end)), first // BATCH % 2 == 1
        if seeds not in done:
            flags = {"PT_HPU_ENABLE_SFG": str(racing)}
            tally, failures = on_a_pair(examine_seeds, seeds, options.thorough_every, flags=flags, timeout=3600)
            done[seeds] = {"seeds": [seeds.start, seeds.stop], "tally": tally, "failures": failures}
            if options.log:
                with options.log.open("a") as log:
                    print(json.dumps(done[seeds]), file=log)
        for failure in done[seeds]["failures"]:
            print(f"signal-from-graph {'on' if racing else 'off'}, {failure}\n", flush=True)
        total.update(done[seeds]["tally"])
        print(f"{total['generated']:,} of {options.programs:,} programs", file=sys.stderr, flush=True)
    for name, count in total.items():
        print(f"{count:>9,} {name}")
    sys.exit(1 if any(total[fault] for fault in FAULTS) else 0)
