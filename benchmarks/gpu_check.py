"""Calibrate and serve on a GPU, and compare both with the CPU.

It makes a convolutional and a recurrent network for scikit-learn's digits, so it downloads nothing.
The exit code is 0 if every comparison passes, 1 if one fails, and 2 without a usable GPU.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

from calibration.graph.writer import GraphWriter
from calibration.models.devices import find_device
from guard import Client, GuardError
from guard.backends.devices import DEVICES
from guard.backends.onnx_runtime import OnnxGraph, open_session
from guard.tensors import Array, TensorSpec
from servers.launch import launched

_PIXELS = TensorSpec("pixels", "FP32", (1, 8, 8))
_WIDTH = 64  # Wide enough for tensor cores, so that TF32 would show if it were on.
_FITTED_ROWS, _CALIBRATED_ROWS = 900, 500  # The rest of the digits are served.
_BATCH_ROWS = (1, 2, 3, 1, 5, 8, 13, 1, 16, 17, 31, 64, 100)
_CALLERS = 8
# Of the largest logit. float32 in another order differs by about 1e-6, and TF32 by about 1e-3.
_LOGIT_TOLERANCE = 1e-4
# Rounding sends the odd row's attack down another path, or its score to the cascade's other side.
_MARGIN_TOLERANCE, _SCORE_TOLERANCE = 0.02, 0.01
_ODD_MARGINS, _ODD_ROWS = 0.05, 0.01
_SHARE_TOLERANCE = 0.03


class Check(NamedTuple):
    """A difference between the two devices, and the most that passes."""

    name: str
    found: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.found <= self.limit  # NaN fails.


@dataclass(frozen=True)
class Calibration:
    report: Mapping[str, Any]
    margin: Array


def convolutional(graph: GraphWriter, rng: np.random.Generator) -> str:
    """The features of two random convolutions. They are flattened by a computed shape."""
    x = _PIXELS.name
    for channels, stride in ((1, 1), (_WIDTH // 2, 2)):
        weight = rng.normal(0, (2 / 9 / channels) ** 0.5, (_WIDTH // 2, channels, 3, 3))
        x = graph.op("Relu", graph.op("Conv", x, weight, pads=[1] * 4, strides=[stride] * 2))
    sizes = graph.op("Concat", graph.op("Shape", x, end=1), np.array([-1]), axis=0)
    return graph.op("Reshape", x, sizes)


def recurrent(graph: GraphWriter, rng: np.random.Generator) -> str:
    """The features of a random LSTM, which reads an image line by line."""
    lines = graph.op("Transpose", graph.op("Squeeze", _PIXELS.name, np.array([1])), perm=[1, 0, 2])
    weights = [rng.normal(0, 2 / size**0.5, (1, 4 * _WIDTH, size)) for size in (8, _WIDTH)]
    states = graph.op("LSTM", lines, *weights, hidden_size=_WIDTH)
    return graph.op("Flatten", graph.op("Transpose", states, perm=[2, 0, 1, 3]))


_Features = Callable[[GraphWriter, np.random.Generator], str]
# Each with its scorer. The cascade serves a backward graph too, and there is none for an LSTM.
_MODELS: dict[_Features, str] = {convolutional: "cascade", recurrent: "pseudo"}


def fitted(features: _Features, x: Array, y: Array) -> bytes:
    """An ONNX model: a logistic regression on those features."""

    def write(head: tuple[Array, ...]) -> bytes:
        width = len(head[1]) if head else 8 * _WIDTH
        graph = GraphWriter(features.__name__, [_PIXELS], TensorSpec("logits", "FP32", (width,)))
        last = features(graph, np.random.default_rng(0))
        return graph.finish(graph.op("Gemm", last, *head) if head else last)

    fit = LogisticRegression(max_iter=1000).fit(OnnxGraph(write(())).run(x)["logits"], y)
    return write((fit.coef_.T, fit.intercept_))


def calibrate(model: Path, data: Path, scorer: str, device: str, out: Path) -> Calibration:
    command = [sys.executable, "-m", "guard", "calibrate", str(model), str(data), "-o", str(out)]
    command += ["--eps", "0.08", "--bounds", "0,1", "--scorer", scorer, "--device", device]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise GuardError(f"guard calibrate failed on {device}:\n{done.stderr.strip()}")
    with np.load(out / "margins.npz") as margins:
        return Calibration(json.loads((out / "report.json").read_text()), margins["margin"])


def serve(bundle: Path, device: str, x: Array) -> dict[str, Array]:
    """A server's answers to the rows in batches of many sizes: in turn, then several at once."""
    ends = np.resize(_BATCH_ROWS, len(x)).cumsum()
    batches = np.split(x, ends[ends < len(x)])
    with (
        launched("guard", bundle, "--device", device) as server,
        Client(server.address) as client,
        ThreadPoolExecutor(_CALLERS) as pool,
    ):
        replies = [*map(client.predict, batches), *pool.map(client.predict, batches)]
    answers = [{**vars(reply), **reply.outputs} for reply in replies]
    names = ("logits", "prediction", "margin", "brittle", "uncovered")
    return {name: np.concatenate([each[name] for each in answers]) for name in names}


def compare_calibrations(cpu: Calibration, other: Calibration) -> Iterator[Check]:
    inexact = sum(each.report["gradients"] != "exact" for each in (cpu, other))
    yield Check("runs without exact gradients", inexact, 0)
    apart = _share_apart(cpu.margin, other.margin, _MARGIN_TOLERANCE)
    yield Check(f"share of margins over {_MARGIN_TOLERANCE:.0%} apart", apart, _ODD_MARGINS)
    for key in ("brittle_ratio", "flagged_ratio"):
        yield Check(
            f"difference in {key}", abs(cpu.report[key] - other.report[key]), _SHARE_TOLERANCE
        )


def compare_answers(cpu: Mapping[str, Array], other: Mapping[str, Array]) -> Iterator[Check]:
    error = np.abs(cpu["logits"] - other["logits"]).max() / np.abs(cpu["logits"]).max()
    yield Check("worst served logit, relative to the largest", error, _LOGIT_TOLERANCE)
    apart = _share_apart(cpu["margin"], other["margin"], _SCORE_TOLERANCE)
    yield Check(f"share of served margins over {_SCORE_TOLERANCE:.0%} apart", apart, _ODD_ROWS)
    for name in ("prediction", "brittle", "uncovered"):
        yield Check(
            f"share of rows with another {name}", np.mean(cpu[name] != other[name]), _ODD_ROWS
        )


def _share_apart(expected: Array, actual: Array, tolerance: float) -> float:
    return float(np.mean(~np.isclose(actual, expected, rtol=tolerance, atol=0)))


def run_checks(model: Path, scorer: str, data: Path, live: Array, device: str) -> Iterator[Check]:
    """Both servers take the bundle that `device` made, so that only serving differs."""
    calibrations = []
    for side, each in enumerate(("cpu", device)):
        bundle, start = model.with_name(f"{model.stem}-{side}"), time.perf_counter()
        calibrations.append(calibrate(model, data, scorer, each, bundle))
        print(f"        calibrated on {each} in {time.perf_counter() - start:.0f} s", flush=True)
    yield from compare_calibrations(*calibrations)
    yield from compare_answers(*(serve(bundle, each, live) for each in ("cpu", device)))


def passes(checks: Iterator[Check]) -> bool:
    """Print each check as it comes. A command that stops is a failure too."""
    passed = True
    try:
        for check in checks:
            verdict = "pass" if check.passed else "FAIL"
            print(
                f"  {verdict}  {check.name}: {check.found:.2g} (at most {check.limit:g})",
                flush=True,
            )
            passed &= check.passed
    except (GuardError, RuntimeError) as error:
        print(f"  FAIL  {error}", flush=True)
        return False
    return bool(passed)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", choices=DEVICES, default="cuda", help="cpu tries this check without a GPU"
    )
    device = parser.parse_args(arguments).device
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    x, y = (digits.images[order, None] / 16).astype(np.float32), digits.target[order]
    fit, kept, live = np.split(np.arange(len(x)), [_FITTED_ROWS, _FITTED_ROWS + _CALIBRATED_ROWS])
    passed = True
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "digits.npz")
        np.savez(data, x=x[kept], y=y[kept])
        for features, scorer in _MODELS.items():
            model = data.with_name(f"{features.__name__}.onnx")
            model.write_bytes(fitted(features, x[fit], y[fit]))
            try:
                find_device(device)
                open_session(model.read_bytes(), device=device)
            except GuardError as error:
                print(f"Nothing was checked: {error}", file=sys.stderr)
                return 2
            print(f"The {features.__name__} network, on {device} against cpu", flush=True)
            passed &= passes(run_checks(model, scorer, data, x[live], device))
    caveat = " Both sides ran on the CPU, so this says nothing of a GPU." if device == "cpu" else ""
    print(f"{'PASSED' if passed else 'FAILED'}.{caveat}")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
