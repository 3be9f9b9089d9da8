"""The CPU of `guard --help` beside importing numpy, and of `guard verify` on ten rows of trees.

Usage: [AGAINST=REVISION] python benchmarks/start_up.py [SHARED]

The trees are two ONNX files, with an array and a CSV file, and XGBoost's and LightGBM's own files.
With AGAINST, that git revision takes turns with this tree. Each figure is the median of five runs.
Exits 1 if the help takes over twice the CPU of numpy's import.
"""

import os
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier
from xgboost import XGBClassifier

from rig import ROOT, checkout, compile_packages, python, shared, use_cores

ROUNDS, ROWS = 5, 10
MOST_FOR_HELP = 2


def jobs(folder: Path) -> dict[str, list[object]]:
    """The arguments of each `guard` command."""
    np.savez(folder / "rows.npz", x=np.load(shared("tables/xgb300d6_magic.npz"))["x"][:ROWS])
    frame = pd.read_csv(shared("tables/credit_coded.csv"))
    frame.head(ROWS).to_csv(folder / "rows.csv", index=False)
    labels = frame.pop("bad")
    XGBClassifier(max_depth=4).fit(frame, labels).save_model(folder / "xgboost.json")
    LGBMClassifier(verbose=-1).fit(frame, labels).booster_.save_model(folder / "lightgbm.txt")
    verify = ["verify", "--eps=0.05", "-o", folder / "verified.npz"]
    table = [folder / "rows.csv", "--label-column=bad", "--scale=std"]
    return {
        "--help": ["--help"],
        "verify, ONNX and .npz": [
            *verify,
            shared("tables/xgb300d6_magic.onnx"),
            folder / "rows.npz",
        ],
        "verify, ONNX and CSV": [*verify, shared("tables/credit_lgbm.onnx"), *table],
        "verify, XGBoost and CSV": [*verify, folder / "xgboost.json", *table],
        "verify, LightGBM and CSV": [*verify, folder / "lightgbm.txt", *table],
    }


def main(folder: Path) -> int:
    use_cores(2)
    trees = {"this tree": ROOT}
    if revision := os.environ.get("AGAINST"):
        trees[revision] = checkout(revision, folder / "revision")
    for tree in trees.values():
        compile_packages(tree)
    numpy = statistics.median(python("-c", "import numpy").cpu_seconds for _ in range(ROUNDS))
    print(f"{'import numpy':32}{numpy:6.2f} s of CPU")
    ours = {}
    for job, arguments in jobs(folder).items():
        turns = [
            [python("-m", "guard", *arguments, cwd=tree).cpu_seconds for tree in trees.values()]
            for _ in range(ROUNDS)
        ]
        ours[job], *theirs = np.median(turns, axis=0)
        beside = "".join(
            f", {ours[job] / each:.2f} of {revision}'s {each:.2f} s" for each in theirs
        )
        print(f"guard {job:26}{ours[job]:6.2f} s, {ours[job] / numpy:4.1f} times numpy's{beside}")
    return int(ours["--help"] > MOST_FOR_HELP * numpy)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(main(Path(name)))
