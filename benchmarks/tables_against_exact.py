"""The promise on real credit and lending models, against exact searches on the original.

Usage: python benchmarks/tables_against_exact.py [SHARED]
Each model is calibrated on half of its file, and judged on rows of the other half. Exits 1 if a
prediction is not the model's decision, or if recall is significantly below the promise.
"""

import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import calibration
from calibration.stats.evaluation import share_interval
from exact_table import ExactLinear, ExactTrees, open_model, probability
from guard import Guard
from guard.tensors import Array
from rig import shared

ROWS = 1000
EPS = 0.1
COST = 0.1  # Of the category that may change. The others are frozen.
CREDIT_CODES = ["Marital", "Home", "Records", "Job"]
LENDING_CODES = ["verification_status", "term", "sub_grade", "addr_state", "emp_length"]


class Case(NamedTuple):
    model: str
    data: str
    codes: list[str]
    cutoff: float
    solver: type[ExactTrees | ExactLinear] = ExactTrees


CASES = [
    Case("credit_xgb", "credit_coded", CREDIT_CODES, 0.2),
    Case("credit_lgbm", "credit_coded", CREDIT_CODES, 0.2),
    Case("credit_catboost", "credit_coded", CREDIT_CODES, 0.2),
    Case("credit_pipe_hgb", "credit_raw", CREDIT_CODES, 0.2),
    Case("credit_xgb_label_at_0.2", "credit_coded", CREDIT_CODES, 0.2),
    Case("credit_pipe_lr", "credit_raw", CREDIT_CODES, 0.2, ExactLinear),
    Case("credit_pipe_ints", "credit_raw", [], 0.2, ExactLinear),
    Case("lending_xgb", "lending", LENDING_CODES, 0.1),
]


def judge(case: Case, model: Path, data: Path, rows: int, folder: Path) -> tuple[Array, ...]:
    """Of `rows` held-out ones: which are flagged, which brittle, and which decided rightly."""
    frame = pd.read_csv(data).drop(columns="bad")
    if not case.codes:
        frame = frame[[each.name for each in open_model(model).get_inputs()]]
    first, second = frame[::2], frame[1::2][:rows]
    options: dict[str, Any] = {}
    if case.codes:
        options = {"categorical": {case.codes[0]: COST}, "freeze": case.codes[1:]}
    calibration.calibrate(
        model,
        first,
        eps=EPS,
        scale="std",
        integer="auto",
        cutoff=case.cutoff,
        out=folder,
        **options,
    )
    guard = Guard.load(folder)
    verdicts = guard.predict(guard.prepare(second))
    decision = probability(open_model(model), second) > np.float32(case.cutoff)

    solver = case.solver(model)
    numbers = first.drop(columns=case.codes)
    reach = (EPS * numbers.std(ddof=0)).to_dict()
    whole = (numbers.fillna(0) % 1 == 0).all().to_dict()
    categories = {name: frame[name].dropna().unique().tolist() for name in case.codes[:1]}
    singles = (second[number : number + 1] for number in range(len(second)))
    brittle = [
        solver.can_flip(r, _values(r, reach, whole) | categories, case.cutoff) for r in singles
    ]
    return verdicts.brittle, np.array(brittle), verdicts.prediction == decision


def _values(
    row: pd.DataFrame, reach: Mapping[Any, float], whole: Mapping[Any, bool]
) -> dict[str, Any]:
    """Those within reach: every whole number, or a fine grid. No column is ever negative."""
    values = {}
    for name, size in reach.items():
        steps = (
            np.arange(-int(size), int(size) + 1) if whole[name] else np.linspace(-size, size, 101)
        )
        if not np.isnan(own := row[name].iloc[0]):
            values[name] = np.unique((own + steps).clip(0))
    return values


def main() -> int:
    failed = False
    for case in CASES:
        model, data = shared(f"tables/{case.model}.onnx"), shared(f"tables/{case.data}.csv")
        with tempfile.TemporaryDirectory() as folder:
            flagged, brittle, right = judge(case, model, data, ROWS, Path(folder, "bundle"))
        low, high = share_interval(int(flagged[brittle].sum()), int(brittle.sum()))
        print(
            f"{case.model:24} {right.sum()} of {ROWS} decisions; {brittle.sum()} brittle, recall "
            f"{flagged[brittle].mean():.1%} ({low:.1%} to {high:.1%}), "
            f"false flags {flagged[~brittle].mean():.1%}"
        )
        failed |= high < 0.95 or not right.all()
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
