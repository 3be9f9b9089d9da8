"""The server under twice its capacity, beside a plain one, and its memory over a long run.

Usage: python benchmarks/serving_stress.py [SHARED [KEEP]]

Capacity is what 32 callers get from it in the same run. The server has one core, which refusals
share with the model. Exits 1 if a target is missed.
"""

import gc
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil

from callers import (
    CALLER_CORE,
    SERVER_CORE,
    Target,
    bundle_of,
    closed_loop,
    measure,
    outcomes,
    poisson,
)
from guard.protocol.values import InferRequest
from servers.launch import launched, request_for
from transports import binary_rest, streams, unary

SECONDS, DEADLINE = 8, 0.1
FEW, MANY = 30_000, 300_000


def overload(name: str, target: Target, request: InferRequest) -> bool:
    rates = [measure(target, request, closed_loop(32, 640)).rate for _ in range(5)]
    capacity = float(np.median(rates))
    took = outcomes(target, request, poisson(2 * capacity, round(2 * capacity * SECONDS)), DEADLINE)
    in_time = len(took["OK"]) / (capacity * SECONDS)
    print(f"{name}: {capacity:.0f} requests/s of capacity, {in_time:.1%} of it answered in time")
    for status, seconds in sorted(took.items()):
        print(
            f"  {status:20} {len(seconds):6}, median {1e3 * np.median(seconds):5.1f} ms", flush=True
        )
    return in_time >= 0.85 and len(took["DEADLINE_EXCEEDED"]) <= 0.01 * sum(map(len, took.values()))


def endurance(bundle: Path) -> bool:
    """The requests come as calls, on streams and over REST, in turns."""
    request = request_for(bundle)
    memory = {}
    with launched("guard", bundle, core=SERVER_CORE) as server:
        for sent in range(FEW, MANY + 1, FEW):
            for transport in (unary, streams, binary_rest):
                measure(Target(server, transport), request, closed_loop(25, FEW // 3))
            memory[sent] = psutil.Process(server.pid).memory_info().rss / 1e6
    print(
        f"resnet_2b: {memory[FEW]:.1f} MB after {FEW:,} requests, {memory[MANY]:.1f} after {MANY:,}"
    )
    return bool(memory[MANY] <= 1.1 * memory[FEW] and max(memory.values()) < 200)


def main(folder: Path) -> int:
    small, large = (bundle_of(name, folder) for name in ("resnet_2b", "cifar10_resnet20_standard"))
    os.sched_setaffinity(0, [CALLER_CORE])
    gc.freeze()  # A collection over torch's objects would stall the callers past a deadline.
    print(
        f"resnet20, twice its capacity for {SECONDS} s, with deadlines of {1e3 * DEADLINE:.0f} ms"
    )
    one, four = (request_for(large, np.zeros((rows, 3, 32, 32), np.float32)) for rows in (1, 4))
    with launched("guard", large, core=SERVER_CORE) as server:
        met = [
            overload("binary REST, 1 row", Target(server, binary_rest), one),
            overload("unary gRPC, 4 rows", Target(server, unary), four),
        ]
        overload("unary gRPC, 1 row", Target(server, unary), one)
    with launched("plain", large, core=SERVER_CORE) as plain:
        with launched("guard", large, "--upstream", plain.address, core=SERVER_CORE) as sidecar:
            overload("sidecar on the plain server's core, 4 rows", Target(sidecar, unary), four)
        overload("plain, 4 rows", Target(plain, unary), four)
    return int(not all([*met, endurance(small)]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(main(Path(sys.argv[2] if sys.argv[2:] else name).resolve()))
