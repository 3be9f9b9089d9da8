"""CPU for `Guard.predict`, over that of the bare model on one thread.

Usage: python benchmarks/predict_cost.py [SHARED [KEEP]]

The two take turns on the same rows. A cold call comes after a pause and unrelated work, as a lone
request does. The bare model is the user's own file, given its inputs ready made. Exits 1 if one row
of resnet_2b, on warm caches, takes over 2.2 times the bare model.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import calibration
from callers import bundle_of
from guard import Guard
from guard.backends.onnx_runtime import import_onnxruntime
from guard.bundle.folder import read_bundle
from guard.tensors import Array
from rig import shared, timed

MOST = 2.2
TURNS = 15
# Each with its rows, its calls in one turn, and whether the caches are cold.
LOADS = ((1, 200, False), (1, 20, True), (32, 20, False), (1000, 2, False))
TABLES = ("credit_pipe_hgb", "credit_pipe_lr")  # Four of their columns are text.
_PAUSE_SECONDS = 0.0005
_NUMBERS, _RECORDS = np.ones(1 << 19), json.dumps([{"id": n, "name": str(n)} for n in range(200)])


def cool() -> None:
    _NUMBERS.sum()
    json.loads(_RECORDS)
    time.sleep(_PAUSE_SECONDS)


def seconds(calls: list[Callable[[], object]], is_cold: bool) -> list[float]:
    """The wall time of each call, and last the CPU time of one on average."""
    walls, cpu = [], 0.0

    def run(some: list[Callable[[], object]]) -> None:
        for call in some:
            start = time.perf_counter()
            call()
            walls.append(time.perf_counter() - start)

    # The clock for CPU time is a system call, so warm calls share one reading.
    for some in [[call] for call in calls] if is_cold else [calls]:
        if is_cold:
            cool()
        cpu += timed(run, some)[1]
    return [*walls, cpu / len(calls)]


def compare(model: Path, bundle: Path, data: object) -> list[float]:
    """The ratio of CPU times under each of the `LOADS`."""
    runtime = import_onnxruntime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    session = runtime.InferenceSession(model, options)
    guard, spec = Guard.load(bundle), read_bundle(bundle).manifest.model
    if session.get_inputs()[0].shape[0] == 1:  # The bundle's copy is the one that takes batches.
        session = runtime.InferenceSession(bundle / "model.onnx", options)
    tensor, ratios = guard.prepare(data), []
    print(
        f"\n{model.stem:19} bare: CPU us      p50      p99  guard: CPU us      p50      p99  ratio"
    )
    for rows, count, is_cold in LOADS:
        batches: list[Array] = np.split(tensor[: rows * count], count)
        feeds = [spec.input_map.inputs(spec.input, batch) for batch in batches]
        bare = [partial(session.run, [spec.scores_output], feed) for feed in feeds]
        ours = [partial(guard.predict, batch) for batch in batches]
        turns = 1e6 * np.array(
            [[seconds([*calls], is_cold) for calls in (bare, ours)] for _ in range(TURNS + 1)][1:]
        )
        ratios.append(float(np.median(turns[:, 1, -1] / turns[:, 0, -1])))
        figures = "".join(
            f"{np.median(each[:, -1]):15.1f}"
            + "".join(f"{np.quantile(each[:, :-1], share):9.1f}" for share in (0.5, 0.99))
            for each in turns.swapaxes(0, 1)
        )
        print(f"{rows:6} {'cold' if is_cold else 'warm':10}{figures}{ratios[-1]:7.2f}", flush=True)
    return ratios


def main(folder: Path) -> int:
    images = np.load(shared("data/cifar10_test.npz"))["x"][:2000]
    lone, *_ = compare(shared("models/resnet_2b.onnx"), bundle_of("resnet_2b", folder), images)
    table = pd.read_csv(shared("tables/credit_raw.csv"))
    for name in TABLES:
        model, bundle = shared(f"tables/{name}.onnx"), folder / name
        if not bundle.exists():  # With proofs, the cost would be theirs.
            options: dict[str, Any] = {"label_column": "bad", "scale": "std", "scorer": "logit"}
            calibration.calibrate(model, table, eps=0.1, limit=800, out=bundle, **options)
        compare(model, bundle, table.drop(columns="bad"))
    print(f"\none row of resnet_2b: {lone:.2f} times the bare model, target {MOST}")
    return int(lone > MOST)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(main(Path(sys.argv[2] if sys.argv[2:] else name).resolve()))
