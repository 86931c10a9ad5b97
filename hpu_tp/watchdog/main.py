"""The process that HPU_TP_WATCHDOG starts beside a server's ranks. It reports each hang once, and ends with them."""

import contextlib
import shutil
import signal
import sys
import time
from pathlib import Path

from hpu_tp.watchdog.supervisor import Supervisor
from hpu_tp.watchdog.text import dump


def watch(folder: Path, seconds: float) -> None:
    supervisor = Supervisor(folder, seconds, allow_idle=True)
    pause = min(seconds / 10, 0.5)
    supervisor.quiet_seconds()
    while supervisor.any_alive():
        if supervisor.is_hung():
            quiet = supervisor.quiet_seconds()
            text = dump(f"no progress for {quiet:.0f} s", supervisor.examine())
            print(f"hpu_tp watchdog: {text}", file=sys.stderr, flush=True)
            while supervisor.any_alive() and supervisor.quiet_seconds() >= quiet:
                time.sleep(pause)
        time.sleep(pause)


def main() -> None:
    folder, seconds, owns_folder = sys.argv[1:]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        with contextlib.suppress(FileNotFoundError):  # A launcher that owns the folder has ended the job.
            watch(Path(folder), float(seconds))
    finally:
        if owns_folder == "True":
            shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
