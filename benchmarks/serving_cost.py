"""Server CPU for each single-row request, beside other servers and under several loads.

Usage: python benchmarks/serving_cost.py [SHARED [KEEP]]

Each server has one core, and the callers another. They take turns, and each figure is the median of
its turns. The peers compute none of our outputs. Exits 1 if a target is missed.
"""

import os
import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from callers import (
    CALLER_CORE,
    SERVER_CORE,
    Load,
    Run,
    Target,
    bundle_of,
    closed_loop,
    measure,
    poisson,
    waves,
)
from servers.launch import Running, launched, request_for
from transports import binary_rest, json_rest, streams, unary

TURNS = 7
# Each with the most that the guard may take, over the plain server.
ORDINARY_LOADS = {
    "one caller": (closed_loop(1, 1000), 1.15),
    "Poisson arrivals at 500 a second": (poisson(500, 600), 1.15),
    "waves of 32": (waves(32, 1600), 1.05),
}
CAPTURED_BEFORE = 200_000  # Rows: a day's first seven minutes, at 500 a second.


def in_turns(title: str, targets: Mapping[str, Target], bundle: Path, load: Load) -> dict[str, Run]:
    request = request_for(bundle)
    runs = [[measure(each, request, load) for each in targets.values()] for _ in range(TURNS + 1)]
    medians = dict(zip(targets, map(Run._make, np.median(runs[1:], axis=0)), strict=True))
    print(f"\n{title}\nserver                CPU us  requests/s  p50 ms  p99 ms")
    for name, run in medians.items():
        print(
            f"{name:20} {1e6 * run.cpu_seconds:7.0f} {run.rate:11.0f} {1e3 * run.p50:7.2f}"
            f" {1e3 * run.p99:7.2f}",
            flush=True,
        )
    return medians


def within(runs: Mapping[str, Run], ours: str, theirs: str, most: float | None = None) -> bool:
    ratio = runs[ours].cpu_seconds / runs[theirs].cpu_seconds
    print(f"{ours} / {theirs}: {ratio:.3f}" + (f", target {most}" if most else ""), flush=True)
    return most is None or ratio <= most


def main(folder: Path) -> int:
    small, large = (bundle_of(name, folder) for name in ("resnet_2b", "cifar10_resnet20_standard"))
    os.sched_setaffinity(0, [CALLER_CORE])
    with ExitStack() as stack:

        def start(kind: str, bundle: Path, *flags: str) -> Running:
            return stack.enter_context(launched(kind, bundle, *flags, core=SERVER_CORE))

        capture = stack.enter_context(tempfile.TemporaryDirectory())
        ours = {
            "plain": Target(start("plain", small), unary),
            "guard": Target(start("guard", small), unary),
            "guard capturing": Target(start("guard", small, "--capture", capture), unary),
        }
        earlier = request_for(small, np.zeros((250, 3, 32, 32), np.float32))
        measure(ours["guard capturing"], earlier, closed_loop(1, CAPTURED_BEFORE // 250))
        met = []
        for title, (load, most) in ORDINARY_LOADS.items():
            runs = in_turns(f"resnet_2b, {title}", ours, small, load)
            met.append(within(runs, "guard", "plain", most))
            met.append(within(runs, "guard capturing", "guard", 1.05))

        guard = ours["guard"].server
        with ExitStack() as peers:
            everyone = ours | {
                kind: Target(peers.enter_context(launched(kind, small, core=SERVER_CORE)), unary)
                for kind in ("kserve", "mlserver", "triton")
            }
            everyone["guard streams"] = Target(guard, streams)  # Triton's build can crash on them.
            everyone["guard binary REST"] = Target(guard, binary_rest)
            everyone["guard JSON REST"] = Target(guard, json_rest)
            runs = in_turns("resnet_2b, 32 callers", everyone, small, closed_loop(32, 1600))
        met += [
            within(runs, "guard", "kserve", 0.8),
            within(runs, "guard", "mlserver", 0.5),
            within(runs, "guard", "plain", 1.05),
            within(runs, "guard capturing", "guard", 1.05),
            within(runs, "guard streams", "kserve", 0.25),
            within(runs, "guard binary REST", "guard", 0.7),
            within(runs, "guard binary REST", "triton", 1),
        ]

        pair = {kind: Target(start(kind, large), unary) for kind in ("plain", "guard")}
        runs = in_turns("resnet20, 32 callers", pair, large, closed_loop(32, 800))
        met.append(within(runs, "guard", "plain", 1.03))

        upstream = pair["plain"].server.address
        pair["sidecar to plain"] = Target(start("guard", large, "--upstream", upstream), unary)
        title = "resnet20, one caller. The sidecar shares its upstream's core"
        runs = in_turns(title, pair, large, closed_loop(1, 300))
        within(runs, "guard", "plain")
        added = runs["sidecar to plain"].p50 - runs["plain"].p50
        print(f"the sidecar adds {1e3 * added:.2f} ms, target 1")
    return int(not all(met) or added > 1e-3)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(main(Path(sys.argv[2] if sys.argv[2:] else name).resolve()))
