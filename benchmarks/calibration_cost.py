"""Time and peak memory of the README's calibration, beside plain inference and a git revision.

Usage: [AGAINST=REVISION] python benchmarks/calibration_cost.py [SHARED]
With AGAINST, that revision and this tree take turns, and it exits 1 if this tree takes over 1.3
times the revision's time or memory. It runs on two cores at most.
"""

import os
import statistics
import sys
import tempfile
from pathlib import Path

from rig import RESNET_FLAGS, ROOT, Cost, checkout, compile_packages, python, shared, use_cores

ROWS = 4000
ROUNDS = 3
MAX_RATIO = 1.3

# The peer: the same rows, read from the same file and classified once each, with no guard.
PLAIN_INFERENCE = """
import os, sys
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = len(os.sched_getaffinity(0))
session = onnxruntime.InferenceSession(sys.argv[1], options)
for row in numpy.load(sys.argv[2])["x"][: int(sys.argv[3])]:
    session.run(None, {"input.1": row.transpose(2, 0, 1)[None].astype("float32") / 255})
"""


def main() -> int:
    cores = use_cores(2)
    revision = os.environ.get("AGAINST")
    model, data = shared("models/resnet_2b.onnx"), shared("data/cifar10_test.npz")
    plain = python("-c", PLAIN_INFERENCE, model, data, ROWS)
    flags = [*RESNET_FLAGS, "--eps=2/255", "--limit", ROWS]
    with tempfile.TemporaryDirectory() as folder:
        trees = {revision: checkout(revision, Path(folder, "revision"))} if revision else {}
        trees["this tree"] = ROOT
        runs: dict[str, list[Cost]] = {name: [] for name in trees}
        for tree in trees.values():
            compile_packages(tree)
        for number in range(ROUNDS):
            for name, tree in trees.items():
                out = ["-o", Path(folder, f"{tree.name} {number}")]
                runs[name].append(
                    python("-m", "guard", "calibrate", model, data, *flags, *out, cwd=tree)
                )
    costs = {
        name: Cost(*map(statistics.median, zip(*each, strict=True))) for name, each in runs.items()
    }
    print(f"{ROWS} rows of resnet_2b on {cores} cores; medians of {ROUNDS} runs in turns")
    for name, cost in {"plain inference": plain, **costs}.items():
        print(
            f"{name:16} {cost.wall_seconds:6.1f} s  {cost.cpu_seconds:6.1f} s of CPU  "
            f"{cost.peak_bytes / 1e6:5.0f} MB"
        )
    if not revision:
        return 0
    ratios = [ours / then for then, ours in zip(*costs.values(), strict=True)]
    print("ratio            {:6.2f}    {:6.2f}           {:5.2f}".format(*ratios))
    return int(max(ratios) > MAX_RATIO)


if __name__ == "__main__":
    sys.exit(main())
