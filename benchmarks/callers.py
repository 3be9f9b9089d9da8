"""Load on a server on loopback, bounded in count, and what it cost the server."""

import asyncio
import os
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import psutil
import uvloop

import calibration
from guard.protocol.infer_types import InferRequest
from rig import RESNET, shared
from servers.launch import Running

Call: TypeAlias = Callable[[], Awaitable[None]]
Load: TypeAlias = Callable[[Call], Awaitable[None]]

_LOOP = asyncio.Runner(loop_factory=uvloop.new_event_loop)  # A cancelled call outlives its load.
_MAX_SECONDS = 600
_BETWEEN_WAVES_SECONDS = 0.005
SERVER_CORE, CALLER_CORE = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))
_BUNDLES: dict[str, dict[str, Any]] = {
    "resnet_2b": RESNET | {"eps": 2 / 255, "limit": 4000},
    # Only its cost matters here, so it gets as short a calibration as a pseudo-margin allows.
    "cifar10_resnet20_standard": {
        **{"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225), "eps": 0.5 / 255},
        **{"limit": 400, "effort": "fast", "scorer": "pseudo"},
    },
}


class Target(NamedTuple):
    server: Running
    transport: Callable[..., Any]  # From transports.py.


class Run(NamedTuple):
    cpu_seconds: float  # The server's, for each request.
    rate: float
    p50: float
    p99: float


def bundle_of(model: str, folder: Path) -> Path:
    if not (folder / model).exists():
        files = shared(f"models/{model}.onnx"), shared("data/cifar10_test.npz")
        calibration.calibrate(*files, out=folder / model, **_BUNDLES[model])
    return folder / model


def cpu_seconds(server: Running) -> float:
    process = psutil.Process(server.pid)
    everyone = (process, *process.children(True))
    # Linux's clock for a process counts nanoseconds, where its ticks count hundredths of a second.
    return sum(time.clock_gettime((~each.pid << 3) | 2) for each in everyone)


def closed_loop(callers: int, count: int) -> Load:
    """Each caller sends its next request when it has the last one's reply."""

    async def load(call: Call) -> None:
        async def caller() -> None:
            for _ in range(count // callers):
                await call()

        await asyncio.gather(*(caller() for _ in range(callers)))

    return load


def waves(size: int, count: int) -> Load:
    """That many at once, and a pause after the last one's reply."""

    async def load(call: Call) -> None:
        for _ in range(count // size):
            await asyncio.gather(*(call() for _ in range(size)))
            await asyncio.sleep(_BETWEEN_WAVES_SECONDS)

    return load


def poisson(rate: float, count: int) -> Load:
    """An open loop: requests come whether or not earlier ones were answered."""

    async def load(call: Call) -> None:
        gaps = np.random.default_rng(0).exponential(1 / rate, count)
        calls = []
        for due in (time.perf_counter() + gaps.cumsum()).tolist():
            await asyncio.sleep(max(0, due - time.perf_counter()))
            calls.append(asyncio.ensure_future(call()))
        await asyncio.gather(*calls)

    return load


def outcomes(
    target: Target, request: InferRequest, load: Load, deadline: float | None = None
) -> dict[str, list[float]]:
    """The seconds that each request took, by its status."""
    took = defaultdict(list)

    async def run() -> None:
        async with target.transport(target.server, request, deadline) as send:

            async def call() -> None:
                start = time.perf_counter()
                status = await send()
                took[status].append(time.perf_counter() - start)

            await asyncio.wait_for(load(call), _MAX_SECONDS)

    _LOOP.run(run())
    return took


def measure(target: Target, request: InferRequest, load: Load) -> Run:
    before = cpu_seconds(target.server)
    start = time.perf_counter()
    took = outcomes(target, request, load)
    wall = time.perf_counter() - start
    cpu = cpu_seconds(target.server) - before
    if took.keys() != {"OK"}:
        raise RuntimeError(f"some requests failed: {list(took)}")
    seconds = took["OK"]
    return Run(cpu / len(seconds), len(seconds) / wall, *np.quantile(seconds, [0.5, 0.99]).tolist())
