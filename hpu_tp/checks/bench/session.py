"""The choices for one benchmark, and the ranks that carry out its jobs."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from hpu_tp import bridge
from hpu_tp.checks.bench.job import Backend, Job, RankReport, Samples
from hpu_tp.checks.bench.results import Source
from hpu_tp.errors import HpuTpError
from hpu_tp.launch.ranks import launch
from hpu_tp.launch.scratch import scratch_folder
from hpu_tp.plans.probe_file import Probe
from hpu_tp.watchdog.supervisor import DEFAULT_SECONDS


class Measured(NamedTuple):
    """Each sample is the highest of any rank."""

    samples: Samples
    on_gaudi: bool

    @property
    def counted(self) -> Source:
        return "counted-on-Gaudi" if self.on_gaudi else "counted-on-emulator"

    @property
    def timed(self) -> Source:
        return "timed-on-Gaudi" if self.on_gaudi else "timed-on-CPU"


@dataclass(kw_only=True)
class Session:
    """Launches are counted at each of `tp_sizes`, and everything else runs at the first."""

    backend: Backend
    tp_sizes: tuple[int, ...]
    layers: int
    batch: int
    rounds: int | None = None
    model: str | None = None
    probe: Probe | None = None
    _done: dict[Job, Measured] = field(default_factory=dict)

    @property
    def workload(self) -> str:
        return f"MiniMax-M2 ({self.model or 'narrow, random weights'}), {self.layers} layers, batch {self.batch}"

    def measure(self, measure: str, rounds: int = 1, **changes: Any) -> Measured:
        """`rounds` is the figure's own default. A job that two figures need runs once."""
        fields = {"backend": self.backend, "nproc": self.tp_sizes[0], "layers": self.layers, "model": self.model}
        job = Job(measure=measure, rounds=self.rounds or rounds, batch=self.batch, **fields | changes)  # type: ignore[arg-type]
        if job not in self._done:
            reports = run_ranks(job)
            self._done[job] = Measured(_highest(reports), job.backend == "gaudi" and not reports[0].emulated)
        return self._done[job]


def _highest(reports: list[RankReport]) -> Samples:
    return {
        row: {
            column: [max(ranks) for ranks in zip(*(report.samples[row][column] for report in reports), strict=True)]
            for column in columns
        }
        for row, columns in reports[0].samples.items()
    }


def rank_environment(job: Job) -> dict[str, str]:
    env = {"HPU_TP_TRACE": "", "HPU_TP_WATCHDOG": ""}
    if job.backend != "gaudi":
        env["OMP_NUM_THREADS"] = "1"
    if job.backend == "gloo":
        return {**env, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}  # Or torch would load an installed bridge.
    env |= bridge.lazy_collective_flags()
    # Counting launches takes time of its own, so it is on only where nothing is timed.
    return {**env, "PT_HPU_ENABLE_CACHE_METRICS": "1" if job.measure in ("minimax", "patterns") else "0"}


def run_ranks(job: Job) -> list[RankReport]:
    with scratch_folder("bench") as folder:
        (folder / "job.json").write_bytes(msgspec.json.encode(job))
        outcome = launch(
            ["-m", "hpu_tp.checks.bench.rank", str(folder)],
            nproc=job.nproc,
            emulate=job.backend == "emulator",
            env=rank_environment(job),
            timeout=DEFAULT_SECONDS,
            capture=True,
        )
        if not outcome.ok:
            raise HpuTpError(f"{outcome.diagnosis}\n{outcome.failed_stderr}".rstrip())
        files = [folder / f"{rank}.json" for rank in range(job.nproc)]
        return [msgspec.json.decode(file.read_bytes(), type=RankReport) for file in files]
