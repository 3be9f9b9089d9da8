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

from callers import CALLER_CORE, SERVER_CORE, bundle_of, closed_loop, open_loop
from servers.launch import Running, launched, request_for

SECONDS, DEADLINE = 10, 0.1
FEW, MANY = 50_000, 500_000


def overload(name: str, server: Running, payload: bytes) -> bool:
    capacity = float(np.median([closed_loop(server, payload, 32, 960).rate for _ in range(5)]))
    took = open_loop(server, payload, 2 * capacity, SECONDS, DEADLINE)
    in_time = len(took.get("OK", [])) / (capacity * SECONDS)
    print(f"{name}: {capacity:.0f} requests/s of capacity, {in_time:.1%} of it answered in time")
    for outcome, seconds in sorted(took.items()):
        print(
            f"  {outcome:26} {len(seconds):6}, median {1e3 * np.median(seconds):5.1f} ms",
            flush=True,
        )
    counts = {outcome: len(seconds) for outcome, seconds in took.items()}
    healthy = not any(key.startswith("health") and key != "health OK" for key in counts)
    return (
        in_time >= 0.85
        and healthy
        and counts.get("DEADLINE_EXCEEDED", 0) <= 0.01 * sum(counts.values())
    )


def endurance(bundle: Path) -> bool:
    """Every other 25,000 requests come on streams."""
    payload, memory = request_for(bundle), {}
    with launched("guard", bundle, core=SERVER_CORE) as server:
        for sent in range(FEW, MANY + 1, FEW):
            for streams in (False, True):
                closed_loop(server, payload, 25, FEW // 2, streams)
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
        met = [overload("guard, 1 row", server, one), overload("guard, 4 rows", server, four)]
    with launched("plain", large, core=SERVER_CORE) as plain:
        with launched("guard", large, "--upstream", plain.address, core=SERVER_CORE) as sidecar:
            overload("sidecar on the plain server's core, 4 rows", sidecar, four)
        overload("plain, 4 rows", plain, four)
    return int(not all([*met, endurance(small)]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(main(Path(sys.argv[2] if sys.argv[2:] else name).resolve()))
