"""Server CPU for each single-row request, beside other servers and under several loads.

Usage: python benchmarks/serving_cost.py [SHARED [KEEP [plain|peers|rest|sidecar...]]]

Each server has one core, and the callers another. They take turns, and each figure is the median of
its turns. The peers compute none of our outputs. Exits 1 if a target is missed.
"""

import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from itertools import chain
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
from guard.protocol.infer_types import InferRequest
from servers.launch import Running, launched, request_for
from transports import binary_rest, json_rest, streams, unary

TURNS = 7
ONE_CALLER, MANY_CALLERS = closed_loop(1, 1000), closed_loop(32, 3200)
# Each with the most that the guard may take, over the plain server.
LOADS = {
    "one caller": (ONE_CALLER, 1.0),
    "Poisson arrivals at 500 a second": (poisson(500, 600), 1.0),
    "waves of 32": (waves(32, 1600), 0.45),
    "32 callers": (MANY_CALLERS, 0.45),
}


def in_turns(
    title: str, targets: Mapping[str, Target], request: InferRequest, load: Load
) -> dict[str, Run]:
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


def on_its_core(kind: str, bundle: Path, *flags: object) -> AbstractContextManager[Running]:
    return launched(kind, bundle, *flags, core=SERVER_CORE)


def beside_the_plain_server(bundle: Path) -> Iterator[bool]:
    with on_its_core("plain", bundle) as plain, on_its_core("guard", bundle) as guard:
        pair = {"plain": Target(plain, unary), "guard": Target(guard, unary)}
        for title, (load, most) in LOADS.items():
            runs = in_turns(f"{bundle.name}, {title}", pair, request_for(bundle), load)
            yield within(runs, "guard", "plain", most)


def beside_other_servers(bundle: Path) -> Iterator[bool]:
    with ExitStack() as stack:
        everyone = {
            kind: Target(stack.enter_context(on_its_core(kind, bundle)), unary)
            for kind in ("mlserver", "kserve", "triton", "guard")
        }
        # Triton's build can crash on streams.
        everyone["guard streams"] = Target(everyone["guard"].server, streams)
        load = closed_loop(32, 1600)
        runs = in_turns(f"{bundle.name}, 32 callers", everyone, request_for(bundle), load)
    yield within(runs, "guard", "triton", 1.1)


def over_rest(bundle: Path) -> Iterator[bool]:
    with on_its_core("guard", bundle) as guard:
        forms = {"gRPC": unary, "binary REST": binary_rest, "JSON": json_rest}
        targets = {name: Target(guard, form) for name, form in forms.items()}
        for title, load, most in (("one caller", ONE_CALLER, 2), ("32 callers", MANY_CALLERS, 2.5)):
            runs = in_turns(f"{bundle.name}, {title}", targets, request_for(bundle), load)
            yield within(runs, "JSON", "binary REST", most)


def as_a_sidecar(bundle: Path, count: int) -> Iterator[bool]:
    """The upstream shares the callers' core, and its CPU is not counted."""
    with (
        launched("plain", bundle, core=CALLER_CORE) as upstream,
        on_its_core("forwarding", bundle, upstream.address) as proxy,
        on_its_core("guard", bundle, "--upstream", upstream.address) as sidecar,
    ):
        pair = {"proxy": Target(proxy, unary), "sidecar": Target(sidecar, unary)}
        for title, callers in (("one caller", 1), ("32 callers", 32)):
            load = closed_loop(callers, count)
            runs = in_turns(f"{bundle.name}, {title}", pair, request_for(bundle), load)
            yield within(runs, "sidecar", "proxy", 1.35)


def main(folder: Path) -> int:
    small, large = (bundle_of(name, folder) for name in ("resnet_2b", "cifar10_resnet20_standard"))
    os.sched_setaffinity(0, [CALLER_CORE])
    parts = {
        "plain": beside_the_plain_server(small),
        "peers": beside_other_servers(small),
        "rest": over_rest(small),
        "sidecar": chain(as_a_sidecar(small, 960), as_a_sidecar(large, 480)),
    }
    met = [each for name in sys.argv[3:] or parts for each in parts[name]]
    return int(not all(met))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(main(Path(sys.argv[2] if sys.argv[2:] else name).resolve()))
