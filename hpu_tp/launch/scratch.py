"""Temporary folders that no way of ending a command leaves behind."""

import contextlib
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path

leases: set[int] = set()
"""File descriptors. If this process is killed, its folders go once every process that inherited these has ended."""


@contextlib.contextmanager
def scratch_folder(purpose: str, inside: Path | None = None) -> Iterator[Path]:
    folder = Path(inside or tempfile.gettempdir(), f"hpu-tp-{purpose}-{uuid.uuid4().hex[:12]}").absolute()
    with unwinding_on_signals():
        # A shell in a session of its own waits for a pipe to close, which the kernel does when we die.
        janitor = subprocess.Popen(
            ["/bin/sh", "-c", 'read -r _; command -p rm -rf -- "$0"', folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        assert janitor.stdin is not None
        with janitor:
            leases.add(janitor.stdin.fileno())
            try:
                folder.mkdir(mode=0o700)
                yield folder
            finally:
                leases.remove(janitor.stdin.fileno())
                shutil.rmtree(folder, ignore_errors=True)
                janitor.kill()
                janitor.wait(60)


@contextlib.contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """Makes SIGTERM and SIGHUP exits that unwind, as SIGINT is, so that folders go and ranks end."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if in_main_thread and signal.getsignal(n) is signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
