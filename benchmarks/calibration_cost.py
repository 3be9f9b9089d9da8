"""Time and peak memory of the reference calibration, beside plain ONNX Runtime inference.

Usage: python benchmarks/calibration_cost.py [SHARED]

Exits 1 if the calibration takes over 3 minutes or 2 GB. It runs on two cores at most.
"""

import sys
import tempfile
from pathlib import Path

from rig import RESNET_FLAGS, python, shared, use_cores

ROWS = 4000
MAX_SECONDS = 180
MAX_BYTES = 2e9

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
    model, data = shared("models/resnet_2b.onnx"), shared("data/cifar10_test.npz")
    plain_seconds, _, plain_bytes = python("-c", PLAIN_INFERENCE, model, data, ROWS)
    with tempfile.TemporaryDirectory() as folder:
        flags = [*RESNET_FLAGS, "--eps=2/255", "--limit", ROWS, "-o", Path(folder, "resnet")]
        seconds, _, peak = python("-m", "guard", "calibrate", model, data, *flags)

    print(f"{ROWS} rows of resnet_2b on {cores} cores")
    print(f"plain inference  {plain_seconds:6.1f} s  {plain_bytes / 1e6:5.0f} MB")
    print(f"guard calibrate  {seconds:6.1f} s  {peak / 1e6:5.0f} MB")
    print(f"ratio            {seconds / plain_seconds:6.1f}    {peak / plain_bytes:5.1f}")
    print(f"budget           {MAX_SECONDS:6.1f} s  {MAX_BYTES / 1e6:5.0f} MB")
    return int(seconds > MAX_SECONDS or peak > MAX_BYTES)


if __name__ == "__main__":
    sys.exit(main())
