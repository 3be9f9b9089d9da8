"""Server CPU for a large model, a table with text and a large batch, beside a git revision.

Usage: [AGAINST=REVISION] python benchmarks/serving_against_revision.py [SHARED [KEEP]]

The revision is HEAD unless one is named, and it must read this tree's bundles. microsoft/resnet-50
comes from Hugging Face. Exits 1 if this tree takes more CPU than the revision, beyond the noise.
"""

import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

import calibration
from callers import CALLER_CORE, SERVER_CORE, Target, bundle_of, closed_loop
from guard import Guard
from guard.bundle.folder import read_bundle
from guard.protocol.infer_types import InferRequest, Tensor
from imagenet_memory import EXPORT, MODELS
from only_eps import LARGE, LARGE_EPS, write_crops
from rig import checkout, python, shared
from servers.launch import launched, request_for
from serving_cost import in_turns, within
from transports import binary_rest, json_rest, unary

MOST = 1.05
TRANSPORTS = {"gRPC": unary, "binary REST": binary_rest, "JSON": json_rest}


def resnet50(folder: Path) -> Path:
    if not (bundle := folder / "resnet50").exists():
        with tempfile.TemporaryDirectory() as name:
            python("-c", EXPORT, LARGE, model := Path(name, "model.onnx"))
            write_crops(photos := Path(name, "photos"))
            flags = ["--resize=224", *MODELS[LARGE], "--only-eps", "--limit=120"]
            python(
                "-m",
                "guard",
                "calibrate",
                model,
                photos,
                *flags,
                "--eps",
                2 * LARGE_EPS,
                "-o",
                bundle,
            )
    return bundle


def credit(folder: Path, table: pd.DataFrame) -> Path:
    """Trees behind a pipeline, with an input for each column, and a proven flag."""
    if not (bundle := folder / "credit").exists():
        model = shared("tables/credit_pipe_hgb.onnx")
        calibration.calibrate(
            model, table, label_column="bad", scale="std", eps=0.1, limit=800, out=bundle
        )
    return bundle


def by_column(bundle: Path, rows: pd.DataFrame) -> InferRequest:
    model = read_bundle(bundle).manifest.model
    inputs = model.input_map.inputs(model.input, Guard.load(bundle).prepare(rows))
    return InferRequest(bundle.name, [Tensor.of(name, array) for name, array in inputs.items()])


def compare(
    title: str, bundle: Path, request: InferRequest, callers: int, count: int, tree: Path
) -> Iterator[bool]:
    with (
        launched("guard", bundle, core=SERVER_CORE, tree=tree, request=request) as before,
        launched("guard", bundle, core=SERVER_CORE, request=request) as after,
    ):
        is_large = sum(len(tensor.raw()) for tensor in request.inputs) > 1 << 20
        forms = {name: each for name, each in TRANSPORTS.items() if name != "JSON" or not is_large}
        targets = {
            f"{name}, {when}": Target(server, transport)
            for name, transport in forms.items()
            for when, server in (("then", before), ("now", after))
        }
        runs = in_turns(title, targets, request, closed_loop(callers, count))
    for name in forms:
        yield within(runs, f"{name}, now", f"{name}, then", MOST)


def main(folder: Path, tree: Path) -> int:
    table = pd.read_csv(shared("tables/credit_raw.csv"))
    large, small, trees = resnet50(folder), bundle_of("resnet_2b", folder), credit(folder, table)
    images = Guard.load(small).prepare(np.load(shared("data/cifar10_test.npz"))["x"][-1000:])
    rows = table.drop(columns="bad")
    os.sched_setaffinity(0, [CALLER_CORE])
    jobs = [
        ("ResNet-50, one caller", large, request_for(large), 1, 8),
        ("ResNet-50, 8 callers", large, request_for(large), 8, 16),
        ("A table with text, one caller", trees, by_column(trees, rows[-1:]), 1, 200),
        ("A table with text, 32 callers", trees, by_column(trees, rows[-1:]), 32, 640),
        ("A table with text, 1,000 rows", trees, by_column(trees, rows[-1000:]), 1, 4),
        ("resnet_2b, 1,000 rows", small, request_for(small, images), 1, 6),
    ]
    met = [each for job in jobs for each in compare(*job, tree)]
    return int(not all(met))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        revision = checkout(os.environ.get("AGAINST", "HEAD"), Path(scratch, "revision"))
        sys.exit(main(Path(sys.argv[2] if sys.argv[2:] else scratch).resolve(), revision))
