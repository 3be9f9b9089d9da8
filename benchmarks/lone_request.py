"""Server CPU for a lone request to the README's bundle, beside a git revision with its own bundle.

Usage: [AGAINST=REVISION] python benchmarks/lone_request.py [SHARED]

The revision is HEAD unless one is named. Exits 1 if this tree takes over 1.1 times its CPU.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np

from callers import CALLER_CORE, SERVER_CORE, Target, closed_loop
from rig import RESNET_FLAGS, ROOT, checkout, python, shared
from servers.launch import launched, request_for
from serving_cost import in_turns
from transports import binary_rest, unary

MOST = 1.1
REQUESTS = 500
STARTS = 11  # From one start of a server to the next, its CPU moves by about 5%.
TRANSPORTS = {"gRPC": unary, "binary REST": binary_rest}


def calibrated(tree: Path, out: Path) -> Path:
    files = shared("models/resnet_2b.onnx"), shared("data/cifar10_test.npz")
    flags = [*RESNET_FLAGS, "--eps=2/255", "--limit=4000", "--no-clever", "--no-adaptive-attack"]
    python("-m", "guard", "calibrate", *files, *flags, "-o", out, cwd=tree)
    return out


def ratios(tree: Path, old: Path, new: Path) -> list[float]:
    """Our CPU over that of the revision in `tree`, for each transport, from one start of both."""
    request = request_for(new)
    with (
        launched("guard", old, core=SERVER_CORE, tree=tree, request=request) as before,
        launched("guard", new, core=SERVER_CORE, request=request) as after,
    ):
        targets = {
            f"{name}, {when}": Target(server, transport)
            for name, transport in TRANSPORTS.items()
            for when, server in (("then", before), ("now", after))
        }
        runs = in_turns("resnet_2b, one caller", targets, request, closed_loop(1, REQUESTS))
    return [runs[f"{n}, now"].cpu_seconds / runs[f"{n}, then"].cpu_seconds for n in TRANSPORTS]


def main(folder: Path) -> int:
    tree = checkout(os.environ.get("AGAINST", "HEAD"), folder / "revision")
    old, new = calibrated(tree, tree / "resnet"), calibrated(ROOT, folder / "resnet")
    os.sched_setaffinity(0, [CALLER_CORE])
    found = np.array([ratios(tree, old, new) for _ in range(STARTS)])
    for name, each in zip(TRANSPORTS, found.T, strict=True):
        print(f"{name}: {np.median(each):.3f} ({min(each):.2f} to {max(each):.2f}), target {MOST}")
    return int(np.median(found, axis=0).max() > MOST)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(main(Path(name)))
