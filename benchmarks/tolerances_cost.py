"""The CPU of a served row under percent tolerances and max_changed, over that of a plain box.

Usage: python benchmarks/tolerances_cost.py [SHARED]
The plain box gives each column the same tolerance at its median value, and lets all change at once.
Both bundles flag by proof, and take turns on rows that neither was calibrated on. It exits 1 if a
ratio is over 3.
"""

import logging
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import calibration
from guard import Guard
from guard.tensors import Array
from rig import shared, timed, use_cores

MODELS = {
    "credit_xgb": "credit_coded",
    "credit_lgbm": "credit_coded",
    "credit_catboost": "credit_coded",
    "credit_pipe_hgb": "credit_raw",
    "credit_pipe_lr": "credit_raw",
}
NUMBERS = ["Seniority", "Time", "Age", "Expenses", "Income", "Assets", "Debt", "Amount", "Price"]
THREATS = ((5, 2), (10, 3))  # The per cent, and how many columns may change.
CALIBRATED_ROWS, TIMED_ROWS = 400, 1024
BATCHES = (1, 256)
MAX_RATIO = 3


def bundle(model: Path, rows: pd.DataFrame, folder: Path, **threat: Any) -> Guard:
    quick: dict[str, Any] = {"effort": "fast", "report_examples": 0, "scorer": "verified"}
    calibration.calibrate(model, rows, out=folder, label_column="bad", **quick, **threat)
    return Guard.load(folder)


def seconds_a_row(guards: list[Guard], batch: Array, size: int) -> Array:
    seconds = np.zeros(len(guards))
    for start in range(0, len(batch), size):
        seconds += [timed(guard.predict, batch[start : start + size])[1] for guard in guards]
    return seconds / len(batch)


def compare(name: str, percent: int, max_changed: int, folder: Path) -> bool:
    model, rows = shared(f"tables/{name}.onnx"), pd.read_csv(shared(f"tables/{MODELS[name]}.csv"))
    kept, live = rows[:CALIBRATED_ROWS], rows[-TIMED_ROWS:]
    sizes = {n: percent / 100 * rows[n][rows[n] > 0].median() for n in NUMBERS}
    frozen = [n for n in rows if n not in (*NUMBERS, "bad")]
    file = {"default": "fixed", "columns": dict.fromkeys(NUMBERS, f"{percent}%")}
    guards = [
        bundle(model, kept, folder / "box", eps=1, scale=sizes, freeze=frozen),
        bundle(model, kept, folder / "file", tolerances=file | {"max_changed": max_changed}),
    ]
    batch = guards[0].prepare(live)
    verdicts = guards[1].predict(batch, outputs=["guard_confirmed", "guard_proven"])
    assert verdicts.confirmed is not None  # noqa: S101
    undecided = verdicts.brittle & ~verdicts.confirmed & ~verdicts.uncovered
    line = f"{name:16} {percent:2}%, {max_changed} at once:"
    ratios = []
    for size in BATCHES:
        plain, ruled = seconds_a_row(guards, batch, size)
        ratios.append(ruled / plain)
        line += f"  by {size}, {ruled * 1e3:.3f} ms a row, {ratios[-1]:.2f} times;"
    print(f"{line}  {verdicts.brittle.mean():.1%} flagged, {undecided.mean():.1%} undecided")
    return bool(max(ratios) <= MAX_RATIO)


def main() -> int:
    use_cores(1)
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        passed = [compare(name, *threat, Path(folder)) for name in MODELS for threat in THREATS]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
