"""The server under twice its capacity, beside a plain one, and its memory and files over a soak.

Usage: python benchmarks/serving_stress.py [SHARED [KEEP [overload|soak...]]]

Capacity is what 32 callers get from it in the same run. The server has one core, which refusals
share with the model. Exits 1 if a target is missed.
"""

import gc
import os
import socket
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import psutil
from prometheus_client.parser import text_string_to_metric_families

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
from guard.protocol.infer_types import InferRequest
from servers.launch import launched, request_for
from transports import binary_rest, cancelled, dropped, json_rest, streams, unary

TURNS, SECONDS, DEADLINE = 5, 5, 0.1
SOAK, ROUNDS = 300_000, 10
SETTLING_SECONDS = 1.5


def overload(name: str, target: Target, request: InferRequest) -> bool:
    """Capacity and overload take turns, since the machine's speed drifts."""
    capacities, shares = [], []
    everything: defaultdict[str, list[float]] = defaultdict(list)
    for _ in range(TURNS):
        capacities.append(capacity := measure(target, request, closed_loop(32, 1280)).rate)
        load = poisson(2 * capacity, round(2 * capacity * SECONDS))
        took = outcomes(target, request, load, DEADLINE)
        shares.append(len(took["OK"]) / (capacity * SECONDS))
        for status, seconds in took.items():
            everything[status] += seconds
    in_time = float(np.median(shares))
    print(
        f"{name}: {np.median(capacities):.0f} requests/s of capacity, {in_time:.1%} of it answered "
        f"in time ({min(shares):.1%} to {max(shares):.1%})"
    )
    for status, seconds in sorted(everything.items()):
        p50, p99 = 1e3 * np.quantile(seconds or [0], [0.5, 0.99])
        print(f"  {status:20} {len(seconds):6}, p50 {p50:5.1f} ms, p99 {p99:5.1f}", flush=True)
    late = len(everything["DEADLINE_EXCEEDED"]) / sum(map(len, everything.values()))
    return in_time >= 0.85 and late <= 0.01


def counted(metrics_port: int) -> dict[str, int]:
    """The requests that reached the server, by their status."""
    with closing(HTTPConnection("127.0.0.1", metrics_port)) as connection:
        connection.request("GET", "/metrics")
        families = text_string_to_metric_families(connection.getresponse().read().decode())
    counts: Counter[str] = Counter()
    for sample in (each for family in families for each in family.samples):
        if sample.name == "guard_requests_total" and sample.value:
            counts[sample.labels["code"]] += int(sample.value)
    return dict(counts)


def soak(title: str, bundle: Path, *flags: object) -> bool:
    """Every kind of request in turns, a third of them given up. The first round is a warm-up."""
    request = request_for(bundle)
    whole, broken = (unary, streams, binary_rest, json_rest), (cancelled, dropped)
    load = closed_loop(25, SOAK // ROUNDS // len((*whole, *broken)))
    with socket.create_server(("127.0.0.1", 0)) as free:
        metrics_port = free.getsockname()[1]
    flags = (*flags, "--max-memory-mb", 512, "--metrics-port", metrics_port)
    memory: list[int] = []
    files: list[int] = []
    with launched("guard", bundle, *flags, core=SERVER_CORE) as server:
        process = psutil.Process(server.pid)
        while sum((counts := counted(metrics_port)).values()) < SOAK:
            for gives_up in broken:
                outcomes(Target(server, gives_up), request, load)
            for transport in whole:
                measure(Target(server, transport), request, load)
            time.sleep(SETTLING_SECONDS)
            memory.append(process.memory_info().rss >> 20)
            # The callers' library is slow to close some connections, which are no leak of ours.
            held = psutil.Process().net_connections()
            files.append(process.num_fds() - sum(each.status == "ESTABLISHED" for each in held))
    print(f"{title}: {counts}. After each round:\n  MiB   {memory}\n  files {files}", flush=True)
    return bool(np.median(memory[-3:]) <= 1.05 * np.median(memory[1:4]) and files[-1] <= files[0])


def overloads(bundle: Path) -> Iterator[bool]:
    print(
        f"resnet20, twice its capacity for {SECONDS} s, with deadlines of {1e3 * DEADLINE:.0f} ms"
    )
    request = request_for(bundle)
    with launched("guard", bundle, core=SERVER_CORE) as server:
        yield overload("gRPC", Target(server, unary), request)
        yield overload("binary REST", Target(server, binary_rest), request)
        yield overload("JSON", Target(server, json_rest), request)
    with launched("plain", bundle, core=SERVER_CORE) as plain:
        with launched("guard", bundle, "--upstream", plain.address, core=SERVER_CORE) as sidecar:
            overload("sidecar on the plain server's core", Target(sidecar, unary), request)
        overload("plain", Target(plain, unary), request)


def soaks(bundle: Path) -> Iterator[bool]:
    yield soak("embedded", bundle)
    with launched("guard", bundle, core=CALLER_CORE) as upstream:
        yield soak("sidecar", bundle, "--upstream", upstream.address)


def main(folder: Path) -> int:
    small, large = (bundle_of(name, folder) for name in ("resnet_2b", "cifar10_resnet20_standard"))
    os.sched_setaffinity(0, [CALLER_CORE])
    gc.freeze()  # A collection over torch's objects would stall the callers past a deadline.
    parts = {"overload": overloads(large), "soak": soaks(small)}
    met = [each for name in sys.argv[3:] or parts for each in parts[name]]
    return int(not all(met))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(main(Path(sys.argv[2] if sys.argv[2:] else name).resolve()))
