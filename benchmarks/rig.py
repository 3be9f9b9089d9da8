"""What the benchmarks share: the test material, and the cost of a call or of a process."""

import io
import os
import subprocess
import sys
import tarfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

_T = TypeVar("_T")

ROOT = Path(__file__).resolve().parents[1]
RESNET: dict[str, Any] = {"mean": (0.4914, 0.4822, 0.4465), "std": (0.2471, 0.2435, 0.2616)}
RESNET_FLAGS = [f"--{name}={','.join(map(str, values))}" for name, values in RESNET.items()]


class Cost(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    peak_bytes: int


def shared(name: str) -> Path:
    """A file in the folder that the first argument names, or else in ../shared."""
    folder = Path(sys.argv[1]).resolve() if sys.argv[1:] else ROOT.parent / "shared"
    if not (folder / name).is_file():
        sys.exit(f"{folder / name} is missing; give the folder that holds models/ and data/")
    return folder / name


def checkout(revision: str, folder: Path) -> Path:
    """The packages at a git revision, unpacked in `folder`. `python -m guard` there runs them."""
    command = ["git", "-C", str(ROOT), "archive", revision, "guard", "calibration"]
    found = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if found.returncode:
        sys.exit(f"cannot check out {revision}; give a commit, a branch or a tag")
    with tarfile.open(fileobj=io.BytesIO(found.stdout)) as archive:
        archive.extractall(folder, filter="data")
    return folder


def compile_packages(tree: Path = ROOT) -> None:
    """Write the packages' bytecode, as pip does, so that no timed process has to compile it."""
    python("-m", "compileall", "-q", "guard", "calibration", cwd=tree)


def use_cores(count: int) -> int:
    """Keep this process and its children to that many cores, or to as many as there are."""
    cores = sorted(os.sched_getaffinity(0))[-count:]
    os.sched_setaffinity(0, cores)
    return len(cores)


def timed(function: Callable[..., _T], *arguments: Any) -> tuple[_T, float]:
    """A call's result, and the CPU seconds that it took."""
    start = time.process_time()
    return function(*arguments), time.process_time() - start


def python(*arguments: object, cwd: Path | None = None) -> Cost:
    """Run Python in a process of its own."""
    start = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=cwd) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed")
    return Cost(
        time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024
    )
