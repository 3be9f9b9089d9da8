"""Server CPU for each single-row request, beside other servers; and a sidecar's added latency.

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

from callers import CALLER_CORE, SERVER_CORE, Run, bundle_of, closed_loop
from servers.launch import Running, launched, request_for

CALLERS, TURNS = 32, 9


def in_turns(
    servers: Mapping[str, Running], payload: bytes, callers: int, count: int
) -> dict[str, Run]:
    runs = [
        [closed_loop(s, payload, callers, count, "streams" in name) for name, s in servers.items()]
        for _ in range(TURNS + 1)
    ]
    medians = dict(zip(servers, map(Run._make, np.median(runs[1:], axis=0)), strict=True))
    print("server                CPU us  requests/s  p50 ms  p99 ms")
    for name, run in medians.items():
        print(
            f"{name:20} {1e6 * run.cpu_seconds:7.0f} {run.rate:11.0f} {1e3 * run.p50:7.2f}"
            f" {1e3 * run.p99:7.2f}",
            flush=True,
        )
    return medians


def within(runs: Mapping[str, Run], ours: str, theirs: str, most: float | None = None) -> bool:
    ratio = runs[ours].cpu_seconds / runs[theirs].cpu_seconds
    print(f"{ours} / {theirs}: {ratio:.3f}" + (f", target {most}" if most else ""))
    return most is None or ratio <= most


def main(folder: Path) -> int:
    small, large = (bundle_of(name, folder) for name in ("resnet_2b", "cifar10_resnet20_standard"))
    os.sched_setaffinity(0, [CALLER_CORE])
    with ExitStack() as stack:

        def start(kind: str, bundle: Path, *flags: str) -> Running:
            return stack.enter_context(launched(kind, bundle, *flags, core=SERVER_CORE))

        print(f"resnet_2b, {CALLERS} callers")
        servers = {
            kind: start(kind, small) for kind in ("guard", "plain", "kserve", "mlserver", "triton")
        }
        servers["guard streams"] = servers["guard"]  # Not Triton's: this build can crash on them.
        servers["guard capturing"] = start("guard", small, "--capture", str(folder / "capture"))
        runs = in_turns(servers, request_for(small), CALLERS, 3200)
        met = [
            within(runs, "guard", "kserve", 0.8),
            within(runs, "guard", "mlserver", 0.5),
            within(runs, "guard", "plain", 1.05),
            within(runs, "guard", "triton"),
            within(runs, "guard capturing", "guard"),
            within(runs, "guard streams", "kserve", 0.25),
        ]

        print(f"\nresnet20, {CALLERS} callers")
        pair = {kind: start(kind, large) for kind in ("guard", "plain")}
        met.append(
            within(in_turns(pair, request_for(large), CALLERS, 1600), "guard", "plain", 1.03)
        )

        print("\nresnet20, one caller. The sidecar shares its upstream's core")
        pair["sidecar to plain"] = start("guard", large, "--upstream", pair["plain"].address)
        runs = in_turns(pair, request_for(large), 1, 500)
        within(runs, "guard", "plain")
        added = runs["sidecar to plain"].p50 - runs["plain"].p50
        print(f"the sidecar adds {1e3 * added:.2f} ms, target 1")
    return int(not all(met) or added > 1e-3)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(main(Path(sys.argv[2] if sys.argv[2:] else name).resolve()))
