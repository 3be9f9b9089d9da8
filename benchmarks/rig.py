"""What the benchmarks share: the test material, and the cost of a call or of a process."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

_T = TypeVar("_T")

RESNET: dict[str, Any] = {"mean": (0.4914, 0.4822, 0.4465), "std": (0.2471, 0.2435, 0.2616)}
RESNET_FLAGS = [f"--{name}={','.join(map(str, values))}" for name, values in RESNET.items()]


class Cost(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    peak_bytes: int


def shared(name: str) -> Path:
    """A file in the folder that the first argument names, or else in ../shared."""
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).resolve().parents[2] / "shared"
    if not (folder / name).is_file():
        sys.exit(f"{folder / name} is missing; give the folder that holds models/ and data/")
    return folder / name


def use_cores(count: int) -> int:
    """Keep this process and its children to that many cores, or to as many as there are."""
    cores = sorted(os.sched_getaffinity(0))[-count:]
    os.sched_setaffinity(0, cores)
    return len(cores)


def timed(function: Callable[..., _T], *arguments: Any) -> tuple[_T, float]:
    """Its result, and the CPU seconds that it took."""
    start = time.process_time()
    return function(*arguments), time.process_time() - start


def python(*arguments: object) -> Cost:
    """Run Python in a process of its own."""
    start = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed")
    return Cost(
        time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024
    )
