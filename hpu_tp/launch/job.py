"""The one way to hand ranks a job and to hear back from them. It imports no torch.

The work is a module-level generator, annotated as `def work(request: Request) -> Iterator[Report]`, with types that
msgspec can encode. Every rank calls it with the same request, and the launcher gets each report as it is yielded.
"""

import contextlib
import importlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar, get_args, get_type_hints

import msgspec

from hpu_tp import bridge
from hpu_tp.errors import HpuTpError
from hpu_tp.launch.ranks import Outcome, launch
from hpu_tp.launch.scratch import scratch_folder

Request = TypeVar("Request")
Report = TypeVar("Report")
Backend = Literal["gaudi", "emulator", "gloo"]


@dataclass(frozen=True)
class Job(Generic[Request, Report]):
    """`timeout` is the seconds without progress that count as a hang. `env` is added to this environment."""

    work: Callable[[Request], Iterator[Report]]
    request: Request
    nproc: int
    emulate: bool
    env: Mapping[str, str] = field(default_factory=dict)
    timeout: float | None = None
    allow_idle: bool = False
    """Whether ranks that wait for no collective and no device may rest for longer than `timeout`."""

    def run(self, on_report: Callable[[int, Report], None], on_poll: Callable[[], None] = lambda: None) -> Outcome:
        """Calls `on_report(rank, report)`, in each rank's order. An error in either callback ends the ranks."""
        decoder = msgspec.msgpack.Decoder(_types_of(self.work)[1])
        received = [0] * self.nproc
        with scratch_folder("job") as folder:

            def poll() -> None:
                for rank in range(self.nproc):
                    while (path := _report_file(folder, rank, received[rank])).exists():
                        report = decoder.decode(path.read_bytes())
                        path.unlink()
                        received[rank] += 1
                        on_report(rank, report)
                on_poll()

            (folder / "request").write_bytes(msgspec.msgpack.encode(self.request))
            outcome = launch(
                ["-m", __name__, self.work.__module__, self.work.__name__, str(folder)],
                nproc=self.nproc,
                emulate=self.emulate,
                env={"TMPDIR": str(folder), **self.env},  # Killed ranks would leave their libraries' files behind.
                timeout=self.timeout,
                allow_idle=self.allow_idle,
                capture=True,
                on_poll=poll,
            )
            poll()
        return outcome

    def finish(
        self,
        on_report: Callable[[int, Report], None] = lambda _rank, _report: None,
        on_poll: Callable[[], None] = lambda: None,
    ) -> list[Report]:
        """Each rank's last report. Raises if a rank dies or hangs."""
        last: dict[int, Report] = {}

        def keep(rank: int, report: Report) -> None:
            last[rank] = report
            on_report(rank, report)

        outcome = self.run(keep, on_poll)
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
    work, rank = getattr(importlib.import_module(module), name), int(os.environ["RANK"])
    request = msgspec.msgpack.decode((folder / "request").read_bytes(), type=_types_of(work)[0])
    draft = folder / f"{rank}.draft"
    for number, report in enumerate(work(request)):
        draft.write_bytes(msgspec.msgpack.encode(report))
        draft.rename(_report_file(folder, rank, number))


if __name__ == "__main__":
    _work_as_rank(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
