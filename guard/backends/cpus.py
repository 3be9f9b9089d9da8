"""Counts the cores that this process may use. ONNX Runtime and torch would count the host's."""

import math
import os
from pathlib import Path


def available_cpus(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The affinity mask's size, or a container's CPU quota if that is smaller."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, math.floor(min(cores or 1, _quota(cgroup))))


def _quota(cgroup: Path) -> float:
    version_2, version_1 = ["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]
    for names in (version_2, version_1):
        try:
            quota, period = map(int, " ".join((cgroup / n).read_text() for n in names).split())
        except (OSError, ValueError):  # No such controller, or the quota "max".
            continue
        if quota > 0:
            return quota / period
    return math.inf
