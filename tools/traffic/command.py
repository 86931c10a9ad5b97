"""Plays seeded random traffic on vllm-gaudi on the emulator, and holds every answer to transformers."""

import argparse
import collections
import dataclasses
import sys
from typing import Any

from hpu_tp.errors import InputError
from hpu_tp.launch.scratch import scratch_folder
from tools.runner.command import add_release_arguments, release_environment
from tools.runner.engines import EngineSetup, Rig
from tools.runner.forks import ForkFailedError
from tools.traffic.check import MODEL, NGRAM, OPTIONS, check
from tools.traffic.requests import make_requests

_ROUND = 100  # So that a fault can be played again without all that came before it.
_SYNC = {"async_scheduling": False}
_UNCACHED = {"enable_prefix_caching": False}
_SETUPS: dict[str, dict[str, Any]] = {
    "lazy-tp1": {"mode": "auto", "tp": 1},
    "lazy-tp2": {"mode": "auto", "tp": 2},
    "lazy-tp1-sync": {"mode": "off", "tp": 1, "options": _SYNC | {"logprobs_mode": "processed_logprobs"}},
    "lazy-tp2-sync": {"mode": "safe", "tp": 2, "options": _SYNC},
    "lazy-tp1-ngram": {"mode": "safe", "tp": 1, "options": NGRAM},
    "lazy-tp1-uncached": {"mode": "safe", "tp": 1, "options": _UNCACHED, "env": {"VLLM_DEFRAG_THRESHOLD": "1"}},
    "lazy-tp1-batched": {"mode": "off", "tp": 1, "env": {"VLLM_PROMPT_BS_BUCKET_MAX": "2"}},
    "lazy-tp1-warmed": {"mode": "auto", "tp": 1, "env": {"VLLM_SKIP_WARMUP": "false"}},
    "compile-tp1-off": {"mode": "off", "tp": 1, "lazy": False},
    "compile-tp1": {"mode": "safe", "tp": 1, "lazy": False},
    "compile-tp2": {"mode": "auto", "tp": 2, "lazy": False},
    "compile-tp1-ngram": {"mode": "auto", "tp": 1, "lazy": False, "options": NGRAM},
}


def _play(rig: Rig, name: str, count: int, seed: int) -> int:
    """The number of faults. An engine that dies is one."""
    setup = EngineSetup(model=MODEL, **_SETUPS[name])
    options = {**OPTIONS, **setup.options}
    faults, events = 0, collections.Counter[str]()
    engine = None
    try:
        engine = rig.start(dataclasses.replace(setup, options=options))
        for number, start in enumerate(range(0, count, _ROUND), start=seed):
            requests = make_requests(min(_ROUND, count - start), number, speculating="speculative_config" in options)
            verdict = check(engine, requests)
            for fault in verdict.faults:
                print(f"{name}, seed {number}: {fault}", flush=True)
            faults += len(verdict.faults)
            events += verdict.events
    except ForkFailedError as error:
        print(f"{name}: the engine died\n{error}", flush=True)
        return faults + 1
    finally:
        if engine:
            engine.close()
    seen = ", ".join(f"{times} {event}" for event, times in events.items())
    print(f"{name}: {faults} wrong of {count} requests from seed {seed}, with {seen}", flush=True)
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/check-traffic", description=__doc__)
    add_release_arguments(parser)
    parser.add_argument("--requests", type=int, default=10_000, help="in all, shared evenly; 10,000 by default")
    parser.add_argument("--seed", type=int, default=0, help=f"of the first {_ROUND} requests; the next take the next")
    parser.add_argument(
        "--only", nargs="+", choices=_SETUPS, default=list(_SETUPS), metavar="SETUP", help="%(choices)s"
    )
    arguments = parser.parse_args()
    share = arguments.requests // len(arguments.only)
    if share < 1:
        parser.error(f"--requests {arguments.requests} is too few: give each of {len(arguments.only)} set-ups one")
    try:
        env = release_environment(arguments)
    except InputError as error:
        parser.error(str(error))
    rounds = -(-share // _ROUND)
    with scratch_folder("traffic") as folder:
        rig = Rig(folder, env)
        try:
            faults = [_play(rig, name, share, arguments.seed + at * rounds) for at, name in enumerate(arguments.only)]
        finally:
            rig.close()
    sys.exit(any(faults))


if __name__ == "__main__":
    main()
