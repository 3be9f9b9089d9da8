"""Load on a server on loopback, bounded in count, and what it cost the server."""

import asyncio
import os
import time
from pathlib import Path
from typing import Any, NamedTuple

import grpc
import numpy as np
import psutil
import uvloop

import calibration
from guard.protocol.messages import (
    HEALTH_SERVICE,
    MODEL_INFER,
    MODEL_STREAM_INFER,
    ModelStreamInferResponse,
)
from rig import RESNET, shared
from servers.launch import Running

SERVER_CORE, CALLER_CORE = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))
_BUNDLES: dict[str, dict[str, Any]] = {
    "resnet_2b": RESNET | {"eps": 2 / 255, "limit": 4000},
    # Only its cost matters here, so it gets as short a calibration as a pseudo-margin allows.
    "cifar10_resnet20_standard": {
        **{"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225), "eps": 0.5 / 255},
        **{"limit": 400, "effort": "fast", "scorer": "pseudo"},
    },
}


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
    return float(sum(sum(each.cpu_times()[:2]) for each in (process, *process.children(True))))


def closed_loop(
    server: Running, payload: bytes, callers: int, count: int, streams: bool = False
) -> Run:
    """Each caller sends its next request when it has the last one's reply."""
    seconds: list[float] = []

    async def caller(channel: Any) -> None:
        unary = channel.unary_unary(MODEL_INFER)
        stream = channel.stream_stream(MODEL_STREAM_INFER)(timeout=600) if streams else None
        for _ in range(count // callers):
            start = time.perf_counter()
            if stream is None:
                await unary(payload)
            else:
                await stream.write(payload)
                if error := ModelStreamInferResponse.FromString(await stream.read()).error_message:
                    raise RuntimeError(error)
            seconds.append(time.perf_counter() - start)
        if stream is not None:
            await stream.done_writing()

    async def everyone() -> None:
        async with grpc.aio.insecure_channel(server.address) as channel:
            await asyncio.wait_for(asyncio.gather(*(caller(channel) for _ in range(callers))), 600)

    before, start = cpu_seconds(server), time.perf_counter()
    uvloop.run(everyone())
    rate, cpu = len(seconds) / (time.perf_counter() - start), cpu_seconds(server) - before
    return Run(cpu / len(seconds), rate, *np.quantile(seconds, [0.5, 0.99]).tolist())


def open_loop(
    server: Running, payload: bytes, rate: float, seconds: float, deadline: float
) -> dict[str, list[float]]:
    """Poisson arrivals, and ten health checks a second. The seconds that each took, by outcome."""
    took: dict[str, list[float]] = {}

    async def send(method: Any, message: bytes, timeout: float, kind: str = "") -> None:
        start, code = time.perf_counter(), "OK"
        try:
            await method(message, timeout=timeout)
        except grpc.aio.AioRpcError as error:
            code = error.code().name
        took.setdefault(kind + code, []).append(time.perf_counter() - start)

    async def everyone() -> None:
        async with grpc.aio.insecure_channel(server.address) as channel:
            infer: Any = channel.unary_unary(MODEL_INFER)
            check: Any = channel.unary_unary(f"/{HEALTH_SERVICE}/Check")
            await infer(payload)
            gaps = np.random.default_rng(0).exponential(1 / rate, round(rate * seconds))
            async with asyncio.TaskGroup() as calls:
                for number, due in enumerate(time.perf_counter() + gaps.cumsum()):
                    if (wait := due - time.perf_counter()) > 0:
                        await asyncio.sleep(wait)
                    calls.create_task(send(infer, payload, deadline))
                    if number % round(rate / 10) == 0:
                        calls.create_task(send(check, b"", 1, "health "))

    uvloop.run(everyone())
    return took
