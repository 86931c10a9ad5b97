"""Temporary folders that a terminated command does not leave behind."""

import contextlib
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def scratch_folder(purpose: str, inside: Path | None = None) -> Iterator[Path]:
    """While it exists, SIGTERM and SIGHUP are exits that unwind, as SIGINT is, so that ranks end too."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if in_main_thread and signal.getsignal(n) is signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        with tempfile.TemporaryDirectory(prefix=f"hpu-tp-{purpose}-", dir=inside) as name:
            yield Path(name).absolute()
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
