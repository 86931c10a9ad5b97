"""Stands in for the probe's ranks, without torch. A case's name says how rank 1 behaves in it."""

import os
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from hpu_tp.analysis.events import Stack
from hpu_tp.checks.probe.cases import Heading, ProbeRequest, Seen, Started

HEADINGS = [
    Heading("hazards", "hangs", "hangs", must_hold=False),
    Heading("rules", "passes", rules=("clean-operand",)),
    Heading("rules", "raises", rules=("same-break",)),
    Heading("rules", "is killed", rules=("ordered-reader",)),
    Heading("isolation", "passes later"),
    Heading("isolation", "never starts", rules=("other-reader",), setup="signalled"),
]


def probe_rank(request: ProbeRequest) -> Iterator[Started | Seen]:
    rank = int(os.environ["RANK"])
    meetings = Path(os.environ["MEETINGS"], str(len(request.done)))
    if request.setup == "signalled":
        sys.exit(3)
    yield Started("GAUDI2", "2.7.1", Stack(bridge_version="1.22.0"), HEADINGS)
    for number, heading in enumerate(request.remaining(HEADINGS)):
        Path(f"{meetings}-{number}-{rank}").touch()
        while not Path(f"{meetings}-{number}-{1 - rank}").exists():
            time.sleep(0.02)
        if rank and heading.name == "hangs":
            time.sleep(600)
        if rank and heading.name == "raises":
            raise RuntimeError(f"cannot use {meetings}")
        if rank and heading.name == "is killed":
            os.kill(os.getpid(), signal.SIGKILL)
        yield Seen("right", key=heading.key)
        if not rank and heading.name in ("raises", "is killed"):
            time.sleep(600)
