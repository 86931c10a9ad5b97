"""Seeded trials of `tune` against faults in the emulator. scripts/fault-trials runs them."""

import argparse
import contextlib
import random
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from hpu_tp.checks.tune import FAILED, tune
from hpu_tp.checks.verify.verifier import Verifier
from hpu_tp.plans.search import NoPlanError
from tests.checks.chain import Chain
from tests.ranks import _context

SITES = 125
KINDS = ("wrong", "hang", "flaky")


class Trial(NamedTuple):
    faulty: set[int]
    pinned: set[int] | None
    runs: int
    passes_verify: bool


def run_trial(chain, kind, seed, repeats=20):
    draw = random.Random(f"{kind} {seed}")
    faulty = set(draw.sample(range(1, chain.sites + 1), 1 + seed % 3))
    numbers = ",".join(map(str, sorted(faulty)))
    chain.variables = {"HPU_EMULATOR_FAULTS": f"{kind}={numbers} period={chain.sites} seed={seed}"}
    before = chain.runs
    with tempfile.TemporaryDirectory() as folder:
        path, verifier = Path(folder, "plan.json"), Verifier(chain, "split")
        try:
            plan = tune(verifier, path, repeats).plan
        except NoPlanError:
            return Trial(faulty, None, chain.runs - before, False)
        runs = chain.runs - before - chain.sites  # Without the one run for each site that corrupts it on purpose.
        verifier.check_mode("auto", path, 1)
    pinned = {int(name.rpartition("#")[2]) for name, site in plan.sites.items() if site.rule == FAILED}
    return Trial(faulty, pinned, runs, verifier.ok)


def main():
    parser = argparse.ArgumentParser(prog="scripts/fault-trials", description=__doc__)
    parser.add_argument("--trials", type=int, default=50)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--both-ranks", action="store_true", help="Run the peer too, instead of mirroring it.")
    parser.add_argument("--kind", choices=KINDS, action="append")
    options = parser.parse_args()
    _context.set_forkserver_preload(
        ["torch._dynamo", "hpu_tp.collectives.communicator", "hpu_tp.emulator.backend", "hpu_tp.checks.tune"]
    )
    passed = True
    for kind in options.kind or KINDS:
        runs, exact, verified, start = defaultdict(list), 0, 0, time.process_time()
        with contextlib.closing(Chain(SITES, mirrored=not options.both_ranks)) as chain:
            for seed in range(options.first_seed, options.first_seed + options.trials):
                trial = run_trial(chain, kind, seed)
                print(f"{kind} {seed}: {trial}", file=sys.stderr, flush=True)
                runs[len(trial.faulty)].append(trial.runs)
                exact += trial.pinned == trial.faulty
                verified += trial.passes_verify
        medians = ", ".join(f"{statistics.median(n):g} (most {max(n)}) for {k}" for k, n in sorted(runs.items()))
        seconds = chain.cpu_seconds + time.process_time() - start
        print(
            f"{kind}: exact in {exact} of {options.trials}; {verified} plans passed a fresh verify; "
            f"median runs {medians} faults; {seconds:.0f} s of CPU",
            flush=True,
        )
        passed &= exact >= 0.95 * options.trials and (kind == "flaky" or verified == options.trials)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
