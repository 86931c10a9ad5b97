"""Stands in for the probe's ranks, without torch. A case's name says how rank 1 behaves in it."""

import os
import signal
import sys
import time
from pathlib import Path

from hpu_tp.analysis.events import Stack
from hpu_tp.checks.probe.job import Heading, Raised, Seen, Started, read_job, read_records, write_record

HEADINGS = [
    Heading("hazards", "hangs", "hangs", must_hold=False),
    Heading("rules", "passes", rules=("clean-operand",)),
    Heading("rules", "raises", rules=("same-break",)),
    Heading("rules", "is killed", rules=("ordered-reader",)),
    Heading("isolation", "passes later"),
    Heading("isolation", "never starts", rules=("other-reader",), setup="signalled"),
]

if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    job = read_job(folder)
    if job.setup == "signalled":
        sys.exit(3)
    write_record(folder, rank, Started("GAUDI2", "2.7.1", Stack(bridge_version="1.22.0"), HEADINGS))
    for reported, heading in enumerate(job.remaining(HEADINGS), start=1):
        while sum(not isinstance(record, Raised) for record in read_records(folder, 1 - rank)) < reported:
            time.sleep(0.02)
        if rank and heading.name == "hangs":
            time.sleep(600)
        if rank and heading.name == "raises":
            write_record(folder, rank, Raised("RuntimeError"))
            raise RuntimeError(f"cannot use {folder}")
        if rank and heading.name == "is killed":
            os.kill(os.getpid(), signal.SIGKILL)
        write_record(folder, rank, Seen("right", key=heading.key))
        if not rank and heading.name in ("raises", "is killed"):
            time.sleep(600)
