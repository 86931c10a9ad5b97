"""What Linux does to the speed of this process's CPUs."""

import os
from collections.abc import Iterator
from pathlib import Path

from hpu_tp.checks.doctor.remark import Remark


def host_findings(root: Path) -> Iterator[Remark]:
    if slow := sorted(_governors(root) - {"performance"}):
        reason = f"The CPU governor is {' and '.join(slow)}. With performance, a Gaudi 2 user decoded 69% faster."
        yield Remark("note", "cpu-governor", reason, "On the host, as root: cpupower frequency-set -g performance")
    if quota := _cpu_quota(root):
        reason = (
            f"A quota limits this container to {quota:g} CPUs. Once it is used up, every rank is stopped for a time."
        )
        yield Remark("note", "cpu-quota", reason, "Remove the CPU limit, and keep the request.")


def _governors(root: Path) -> set[str]:
    """Those of the CPUs that this process may use. A virtual machine often shows none."""
    cpus = root / "sys/devices/system/cpu"
    return {word for cpu in os.sched_getaffinity(0) for word in _words(cpus / f"cpu{cpu}/cpufreq/scaling_governor")}


def _cpu_quota(root: Path) -> float | None:
    """The tightest quota, in CPUs, of this process's control group and those above it."""
    quotas = []
    for group in _cpu_groups(root):
        # Version 2 of control groups has one file, and version 1 has two.
        words = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def _cpu_groups(root: Path) -> Iterator[Path]:
    for line in _words(root / "proc/self/cgroup"):
        _, _, rest = line.partition(":")
        controllers, _, path = rest.partition(":")
        if not controllers or "cpu" in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / group for group in (own, *own.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
