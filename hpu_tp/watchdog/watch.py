"""Makes this rank observable by a supervisor. Importing it loads no torch.

The judging is done in another process, because a rank that is stuck in the bridge may hold the GIL.
"""

import contextlib
import faulthandler
import functools
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hpu_tp.hooks import when_imported
from hpu_tp.watchdog.journal import Journal

if TYPE_CHECKING:
    from hpu_tp.watchdog.listener import JournalListener

STACK_SIGNAL = signal.SIGURG  # Ignored by default, so it harms no process that lacks the handler.
END_OF_STACKS = b"End of stacks\n"
_SPAWN_SECONDS = 600
# In the background: once standard input closes, and if the folder $0 exists, run the command.
_AFTER_END_OF_INPUT = 'exec 3<&0; { read -r _ <&3; [ -d "$0" ] && exec "$@"; } >/dev/null &'


class _Watched:
    """This process's part in a folder that the ranks of one host share."""

    def __init__(self, folder: Path, rank: int, *, launched: bool) -> None:
        self.folder = folder
        self._launched = launched
        self.listener: JournalListener | None = None
        _offer_stacks(folder, rank)
        self.journal = Journal(folder, rank)
        self.records = True
        self.supervised = False

    def record_collectives(self) -> None:
        from hpu_tp.watchdog.listener import JournalListener

        if self.records and self.listener is None:
            # A server's mark_step is left as it is.
            self.listener = JournalListener(self.journal, watch_marks=self._launched)
        self.journal.beat()


_watched: _Watched | None = None


def start(seconds: float) -> None:
    """Has a dump written to stderr whenever this host's ranks are stuck for `seconds`. Further calls do nothing.

    Call it on every rank at the same point of the program, after `init_process_group`.
    """
    import torch.distributed as dist

    global _watched
    if _watched is None or not _watched.supervised:
        folder = _watched.folder if _watched else Path(tempfile.gettempdir(), f"hpu-tp-{uuid.uuid4().hex[:12]}")
        with _supervisor_afterwards(folder, seconds, owns_folder=_watched is None):
            store = dist.distributed_c10d._get_default_store()
            _watched = _watched or _Watched(_agree_on_folder(folder, store), dist.get_rank(), launched=False)
        _watched.supervised = True
    _watched.record_collectives()


def report_to(folder: Path, rank: int) -> None:
    """For a launcher's ranks, before their script starts. Recording begins when the script has its process group."""
    global _watched
    watched = _Watched(folder, rank, launched=True)
    _watched = watched

    def record_after_init() -> None:
        c10d: Any = sys.modules["torch.distributed.distributed_c10d"]
        init = c10d.init_process_group

        @functools.wraps(init)
        def init_process_group(*args: Any, **kwargs: Any) -> None:
            init(*args, **kwargs)
            watched.record_collectives()

        for module in (c10d, sys.modules["torch.distributed"]):
            vars(module)["init_process_group"] = init_process_group

    when_imported("torch.distributed.distributed_c10d", record_after_init)


def record_nothing() -> None:
    """For a launched rank that times its collectives, before `init_process_group`. It must call `show_progress`."""
    if _watched is not None:
        _watched.records = False


def show_progress() -> None:
    if _watched is not None:
        _watched.journal.beat()


def record_step(group: Any) -> None:
    """For a server whose ranks all call this in each step. Compiled code shows no other progress."""
    if _watched is not None and _watched.listener is not None:
        _watched.listener.on_step(group)


@contextlib.contextmanager
def _supervisor_afterwards(folder: Path, seconds: float, *, owns_folder: bool) -> Iterator[None]:
    """It starts when the block ends, or when this rank is killed in it, so someone always removes the folder.

    It is no descendant of this rank, because vLLM kills a hung rank's whole tree.
    """
    supervisor = [sys.executable, "-m", "hpu_tp.watchdog.supervisor", str(folder), str(seconds), str(owns_folder)]
    command = ["/bin/sh", "-c", _AFTER_END_OF_INPUT, str(folder), *supervisor]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as shell:
        shell.wait(_SPAWN_SECONDS)
        yield


def _agree_on_folder(own: Path, store: Any) -> Path:
    """Each rank makes its `own`, and that of each host's first rank stays. Nobody waits for anybody."""
    own.mkdir(mode=0o700)
    first = Path(os.fsdecode(store.compare_set(f"hpu_tp/watchdog/{socket.gethostname()}", "", str(own))))
    if first == own or not first.is_dir():  # Containers can share a host name without sharing their files.
        return own
    own.rmdir()
    return first


def _offer_stacks(folder: Path, rank: int) -> None:
    """A thread writes the stacks when it is asked, and a signal handler does where that thread cannot run."""
    append = os.O_WRONLY | os.O_CREAT | os.O_APPEND
    stacks = os.open(folder / f"{rank}.stack", append, 0o600)
    # A file of its own, since the thread may answer an old request later, when the rank has moved on.
    forced_stacks = os.open(folder / f"{rank}.forced", append, 0o600)
    os.mkfifo(folder / f"{rank}.ask", 0o600)
    requests = os.open(folder / f"{rank}.ask", os.O_RDWR)

    def answer() -> None:
        while os.read(requests, 65536):
            faulthandler.dump_traceback(stacks)
            os.write(stacks, END_OF_STACKS)

    faulthandler.register(STACK_SIGNAL, forced_stacks, chain=True)
    thread = threading.Thread(target=answer, name="hpu_tp watchdog", daemon=True)
    thread.start()
    (folder / f"{rank}.thread").write_text(str(thread.native_id))
