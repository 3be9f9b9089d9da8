"""Proofs on tree ensembles of production size, beside the bare model and Veritas.

Usage: python benchmarks/large_trees.py [SEED]

Each model is trained from the seed, calibrated with --only-eps, and timed on other rows, one at a
time and on one core. The guard and the bare model take turns in runs of 100 rows, so that each has
its own caches. A row's time is the median of three. Exits 1 if the XGBoost model misses a target.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd

from guard import Guard
from guard.bundle.folder import MODEL, PROOF
from guard.tensors import Array
from guard.verification.trees.forest import Forest
from large_forests import lightgbm_with_categories, lightgbm_with_ten_classes, xgboost_1500
from on_veritas import SEARCHES, by_veritas, for_veritas
from rig import ROOT, python, timed, use_cores

EPS, WIDER_EPS = 0.05, 0.1  # In standard deviations.
ROWS, ROWS_IN_A_RUN, TURNS = 2000, 100, 3
VERITAS_ROWS, VERITAS_SECONDS = 200, 0.25
MOST_MEAN, MOST_P99, MOST_PASSES = 6, 20, 250_000  # In plain passes of single rows.
MOST_UNDECIDED, LEAST_SPEED_UP = 0.005, 50


def seconds_by_row(calls: list[Callable[[Array], object]], x: Array) -> Array:
    """[calls, rows], in CPU time."""
    seconds = np.zeros((len(calls), len(x)))
    for run in np.array_split(np.arange(len(x)), len(x) // ROWS_IN_A_RUN):
        for own, call in zip(seconds, calls, strict=True):
            for row in run.tolist():
                batch, start = x[row : row + 1], time.thread_time()
                call(batch)
                own[row] = time.thread_time() - start
    return seconds


def bare_model(bundle: Path) -> Callable[[Array], object]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(bundle / MODEL, options)
    name = session.get_inputs()[0].name
    return lambda batch: session.run(None, {name: batch})


def shares(guard: Guard, x: Array, eps: float) -> float:
    """Print what is found at eps, and return the share that is undecided."""
    found, seconds = timed(lambda: guard.predict(x, eps=eps, outputs=["guard_confirmed"]))
    undecided = found.brittle & ~found.uncovered & ~np.asarray(found.confirmed)
    batched = f", {1e3 * seconds / len(x):.2f} ms a row in one batch" if eps == EPS else ""
    print(
        f"  At {eps}: {found.brittle.mean():.1%} flagged, {undecided.mean():.2%} undecided{batched}"
    )
    return float(undecided.mean())


def beats_veritas(guard: Guard, bundle: Path, x: Array, seconds: float) -> bool:
    """`seconds` is our mean for a row. Where Veritas has an answer in time, it must be ours."""
    trees = for_veritas(Forest.from_arrays(dict(np.load(bundle / PROOF))))
    ours = guard.predict(x)
    runs = [timed(by_veritas, trees, x, ours.prediction, EPS, s, VERITAS_SECONDS) for s in SEARCHES]
    (brittle, is_decided), their_seconds = min(runs, key=lambda run: run[1])
    speed_up, differing = their_seconds / len(x) / seconds, (brittle != ours.brittle) & is_decided
    print(
        f"  Veritas, within {VERITAS_SECONDS} s a row: {speed_up:.0f} times our CPU, "
        f"{1 - is_decided.mean():.0%} undecided, {differing.sum()} other verdicts"
    )
    return bool(speed_up >= LEAST_SPEED_UP and not differing.any())


def calibrated(model: Path, rows: pd.DataFrame) -> tuple[Path, pd.DataFrame, float]:
    """The bundle, the rows that it has not seen, and the CPU seconds of the whole command."""
    data, bundle = model.with_suffix(".parquet"), model.with_suffix("")
    rows[:ROWS].to_parquet(data, index=False)
    command = ["calibrate", model, data, "--eps", EPS, "--only-eps", "-o", bundle]
    return bundle, rows[ROWS:], python("-m", "guard", *command, cwd=ROOT).cpu_seconds


def measure(bundle: Path, rows: pd.DataFrame, calibration: float, with_veritas: bool) -> bool:
    guard = Guard.load(bundle, threads=1)
    x = guard.prepare(rows)
    calls = [bare_model(bundle), guard.predict]
    plain, guarded = np.median([seconds_by_row(calls, x) for _ in range(TURNS)], axis=0)
    one_pass = plain.mean()
    mean, p99 = guarded.mean() / one_pass, np.quantile(guarded, 0.99) / one_pass
    print(f"{bundle.name}: a plain pass takes {1e3 * one_pass:.2f} ms")
    print(f"  A row takes {1e3 * guarded.mean():.2f} ms: {mean:.1f} passes, and {p99:.1f} at p99")
    print(f"  Calibration takes {calibration:.0f} CPU-s: {calibration / one_pass:,.0f} passes")
    undecided = max(shares(guard, x, eps) for eps in (EPS, WIDER_EPS))
    is_met = mean <= MOST_MEAN and p99 <= MOST_P99 and undecided <= MOST_UNDECIDED
    if with_veritas:
        is_met &= beats_veritas(guard, bundle, x[:VERITAS_ROWS], guarded.mean())
    return bool(is_met and calibration / one_pass <= MOST_PASSES)


def main(folder: Path, seed: int) -> bool:
    use_cores(2)
    trainers = (xgboost_1500, lightgbm_with_categories, lightgbm_with_ten_classes)
    first, *others = (calibrated(*train(folder, seed)) for train in trainers)
    use_cores(1)
    is_met = measure(*first, with_veritas=True)
    for other in others:
        measure(*other, with_veritas=False)
    return is_met


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(int(not main(Path(temporary), int(sys.argv[1]) if sys.argv[1:] else 0)))
