"""Verifying trees: CPU time beside Veritas, a server's CPU beside the logit scorer's, and memory.

Usage: python benchmarks/trees_against_veritas.py [SHARED]

The faster of Veritas's two searches counts. Exits 1 if a target is missed.
"""

import itertools
import os
import sys
import tempfile
import tracemalloc
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

import grpc
import numpy as np

import calibration
from calibration.inputs.problem import load_problem
from calibration.inputs.verifiers import verifier_parts
from calibration.margins.bounds.proof import OFFLINE_NODES
from callers import CALLER_CORE, SERVER_CORE, Target, closed_loop, measure
from guard import Guard
from guard.protocol.grpc_codec import encode_request
from guard.protocol.infer_types import InferRequest, Tensor
from guard.protocol.messages import MODEL_INFER
from guard.tensors import Array
from guard.verification.trees.forest import Forest
from on_veritas import SEARCHES, by_veritas, for_veritas
from rig import shared, timed
from servers.launch import Running, launched, request_for
from transports import Send

MODELS = ("xgb100d4_magic", "xgb300d6_magic", "lgb200d6_letter")
TURNS = 3
SERVER_TURNS = 7
LEAST_SPEED_UP = 3
MOST_SERVER_CPU = 3
MOST_MEMORY_GROWTH = 1.5


def offline(name: str, x: Array, eps: float, brittle: Array) -> bool:
    problem = load_problem(shared(f"tables/{name}.onnx"), x)
    parts = verifier_parts(problem, "linf", OFFLINE_NODES)
    verifier = parts.open(problem.classifier.served)
    trees = for_veritas(Forest.from_arrays(parts.arrays()))

    def settle(rows: Array) -> Array:
        decision = np.resize(problem.prediction, len(rows))
        return verifier.verify(rows, decision, eps, np.ones(len(rows), bool), True).confirmed

    seconds = np.zeros((TURNS, 1 + len(SEARCHES)))
    for turn in seconds:
        ours, turn[0] = timed(settle, x)
        for number, search in enumerate(SEARCHES, start=1):
            (theirs, _), turn[number] = timed(by_veritas, trees, x, problem.prediction, eps, search)
    our_time, *their_times = np.median(seconds, axis=0) / len(x)

    peaks = []
    for copies in (1, 10):
        rows = np.tile(x, (copies, 1))
        tracemalloc.start()
        settle(rows)
        peaks.append(tracemalloc.get_traced_memory()[1] - rows.nbytes)  # Less the examples.
        tracemalloc.stop()
    speed_up = min(their_times) / our_time
    print(
        f"{name}: {1e6 * our_time:.0f} us a row, {speed_up:.1f} times as fast as Veritas. Wrong "
        f"rows: {(ours != brittle).sum()}, and Veritas {(theirs != brittle).sum()}. Memory "
        f"{peaks[0] / 2**20:.0f} MiB, and {peaks[1] / peaks[0]:.2f} times that on 10x the rows",
        flush=True,
    )
    is_bounded = peaks[1] <= MOST_MEMORY_GROWTH * peaks[0]
    return bool((ours == brittle).all() and speed_up >= LEAST_SPEED_UP and is_bounded)


def serving(name: str, x: Array, eps: float, brittle: Array, folder: Path) -> bool:
    @asynccontextmanager
    async def each_row(server: Running, request: InferRequest, _: None) -> AsyncIterator[Send]:
        """A proof's cost depends on the row, so the rows take turns."""
        input_name = request.inputs[0].name
        requests = (InferRequest(name, [Tensor.of(input_name, row[None])]) for row in x)
        payloads = itertools.cycle(list(map(encode_request, requests)))
        async with grpc.aio.insecure_channel(server.address) as channel:
            method: Any = channel.unary_unary(MODEL_INFER)

            async def send() -> str:
                await method(next(payloads))
                return "OK"

            yield send

    bundles = [folder / scorer / name for scorer in ("auto", "logit")]
    for bundle in bundles:
        options = {"eps": eps, "scorer": bundle.parent.name, "effort": "fast", "out": bundle}
        calibration.calibrate(shared(f"tables/{name}.onnx"), x[:300], **options)  # type: ignore[arg-type]
    flagged = Guard.load(bundles[0]).predict(x).brittle
    recall, false_flags = flagged[brittle].mean(), flagged[~brittle].mean()
    print(f"  The default scorer: recall {recall:.1%}, false flags {false_flags:.2%}")
    request = request_for(bundles[0])
    with ExitStack() as stack:
        servers = [stack.enter_context(launched("guard", b, core=SERVER_CORE)) for b in bundles]
        ratios = {}
        for callers in (32, 1):
            load = closed_loop(callers, len(x) if callers > 1 else len(x) // 4)
            runs = [
                [measure(Target(server, each_row), request, load).cpu_seconds for server in servers]
                for _ in range(SERVER_TURNS)
            ]
            verified, logit = np.median(runs, axis=0)
            ratios[callers] = verified / logit
            print(
                f"  {callers} at once: {1e6 * verified:.0f} us of server CPU a request, "
                f"{ratios[callers]:.2f} times the logit scorer's",
                flush=True,
            )
    return bool(ratios[32] <= MOST_SERVER_CPU and recall == 1 and false_flags <= 0.01)


def main(folder: Path) -> bool:
    os.sched_setaffinity(0, [CALLER_CORE])
    met = True
    for name in MODELS:
        truth = np.load(shared(f"tables/{name}.npz"))
        met &= offline(name, truth["x"], truth["eps"].item(), truth["brittle"])
        met &= serving(name, truth["x"], truth["eps"].item(), truth["brittle"], folder)
    return met


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(int(not main(Path(temporary))))
