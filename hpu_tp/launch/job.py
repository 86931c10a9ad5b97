"""The one way to hand ranks a job and to hear back from them. It imports no torch.

The work is a module-level generator, annotated as `def work(request: Request) -> Iterator[Report]`, with types that
msgspec can encode. Every rank calls it with the same request, and the launcher gets each report as it is yielded.
"""

import contextlib
import importlib
import os
import sys
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar, get_args, get_type_hints

import msgspec

from hpu_tp import bridge
from hpu_tp.errors import HpuTpError
from hpu_tp.launch.rank_main import RANK_VARIABLE
from hpu_tp.launch.ranks import Deadline, Outcome, Ranks
from hpu_tp.launch.scratch import scratch_folder

Request = TypeVar("Request")
Report = TypeVar("Report")
Backend = Literal["gaudi", "emulator", "gloo"]


@dataclass(frozen=True)
class Job(Generic[Request, Report]):
    """The fields after the first two are those of `Ranks`."""

    work: Callable[[Request], Iterator[Report]]
    request: Request
    nproc: int
    emulate: bool
    env: Mapping[str, str] = field(default_factory=dict)
    timeout: float | None = None
    allow_idle: bool = False
    own_ranks: bool = False

    def events(self, deadline: Deadline) -> Generator[tuple[int, Report] | Outcome, None, None]:
        """Each report with its rank, in that rank's order, and at last the outcome. Closing it ends the ranks."""
        decoder = msgspec.msgpack.Decoder(_types_of(self.work)[1])
        received = [0] * self.nproc
        with scratch_folder("job") as folder:

            def unread() -> list[int]:
                return [rank for rank, count in enumerate(received) if _report_file(folder, rank, count).exists()]

            (folder / "request").write_bytes(msgspec.msgpack.encode(self.request))
            command = ["-m", __name__, self.work.__module__, self.work.__name__, str(folder)]
            env = {"TMPDIR": str(folder), **self.env}  # Killed ranks would leave their libraries' files behind.
            options = {"allow_idle": self.allow_idle, "capture": True, "own_ranks": self.own_ranks}
            ranks = Ranks(command, self.nproc, self.emulate, env, self.timeout, **options)
            with contextlib.closing(ranks.watch(deadline, pause_if=lambda: bool(unread()))) as pauses:
                for outcome in pauses:
                    while not (outcome and outcome.hung) and (senders := unread()):  # After a hang, they come too late.
                        path = _report_file(folder, rank := senders[0], received[rank])
                        received[rank] += 1
                        yield rank, decoder.decode(path.read_bytes())
                        path.unlink()
                    if outcome:
                        yield outcome

    def run(self, on_report: Callable[[int, Report], None], deadline: Deadline | None = None) -> Outcome:
        """Calls `on_report(rank, report)`, which may restart the `deadline`. An error in it ends the ranks."""
        with contextlib.closing(self.events(deadline or Deadline())) as events:
            while not isinstance(event := next(events), Outcome):
                on_report(*event)
        return event

    def finish(
        self, on_report: Callable[[int, Report], None] = lambda *_: None, deadline: Deadline | None = None
    ) -> list[Report]:
        """Each rank's last report. Raises if a rank dies or hangs."""
        last: dict[int, Report] = {}

        def keep(rank: int, report: Report) -> None:
            last[rank] = report
            on_report(rank, report)

        outcome = self.run(keep, deadline)
        if not outcome.ok:
            raise HpuTpError(f"the ranks failed: {outcome.diagnosis}\n{outcome.failed_stderr}".rstrip())
        return [last[rank] for rank in range(self.nproc)]


@contextlib.contextmanager
def joined_world(backend: Backend) -> Iterator[None]:
    """For a rank's work: the default process group, which no rank leaves before all are done."""
    if backend != "gloo":
        bridge.load()
    import torch.distributed as dist

    dist.init_process_group("gloo" if backend == "gloo" else "hccl")
    yield
    dist.barrier()
    dist.destroy_process_group()


def _types_of(work: Callable[..., Any]) -> tuple[Any, Any]:
    request, reports = get_type_hints(work).values()
    return request, get_args(reports)[0]


def _report_file(folder: Path, rank: int, number: int) -> Path:
    return folder / f"{rank}-{number}.report"


def _work_as_rank(module: str, name: str, folder: Path) -> None:
    work, rank = getattr(importlib.import_module(module), name), int(os.environ[RANK_VARIABLE])
    request = msgspec.msgpack.decode((folder / "request").read_bytes(), type=_types_of(work)[0])
    draft = folder / f"{rank}.draft"
    for number, report in enumerate(work(request)):
        draft.write_bytes(msgspec.msgpack.encode(report))
        draft.rename(_report_file(folder, rank, number))


if __name__ == "__main__":
    _work_as_rank(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
