"""The choices for one benchmark, and the ranks that carry out its measurements."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hpu_tp import bridge
from hpu_tp.checks.bench.rank import Measurement, RankSamples, measure_on_rank
from hpu_tp.checks.bench.results import Samples, Source
from hpu_tp.launch.job import Backend, Job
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
    work: Callable[[Measurement], Iterator[RankSamples]] = measure_on_rank
    _done: dict[Measurement, Measured] = field(default_factory=dict)

    @property
    def workload(self) -> str:
        return f"MiniMax-M2 ({self.model or 'narrow, random weights'}), {self.layers} layers, batch {self.batch}"

    def measure(self, measure: str, rounds: int = 1, **changes: Any) -> Measured:
        """`rounds` is the figure's own default. A measurement that two figures need runs once."""
        fields = {"backend": self.backend, "nproc": self.tp_sizes[0], "layers": self.layers, "model": self.model}
        asked = Measurement(measure=measure, rounds=self.rounds or rounds, batch=self.batch, **fields | changes)  # type: ignore[arg-type]
        if asked not in self._done:
            reports = self.run_ranks(asked)
            self._done[asked] = Measured(_highest(reports), asked.backend == "gaudi" and not reports[0].emulated)
        return self._done[asked]

    def run_ranks(self, asked: Measurement) -> list[RankSamples]:
        env = {"HPU_TP_TRACE": "", "HPU_TP_WATCHDOG": ""}
        if asked.backend != "gaudi":
            env["OMP_NUM_THREADS"] = "1"
        if asked.backend == "gloo":
            env["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"  # Or torch would load an installed bridge.
        else:
            env |= {**bridge.lazy_collective_flags(), "PT_HPU_ENABLE_CACHE_METRICS": str(int(asked.counts_launches))}
        return Job(self.work, asked, asked.nproc, asked.backend == "emulator", env, DEFAULT_SECONDS).finish()


def _highest(reports: list[RankSamples]) -> Samples:
    return {
        row: {
            column: [max(ranks) for ranks in zip(*(report.samples[row][column] for report in reports), strict=True)]
            for column in columns
        }
        for row, columns in reports[0].samples.items()
    }
