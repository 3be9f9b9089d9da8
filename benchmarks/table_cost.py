"""Time and memory to calibrate the lending model, on ten times the rows and beside a git revision.

Usage: [AGAINST=REVISION] python benchmarks/table_cost.py [SHARED]
Exits 1 if ten times the rows take over 11 times the time or twice the memory, or with AGAINST, over
1.5 times that revision's time. It runs on two cores at most.
"""

import os
import sys
import tempfile
from pathlib import Path

import pandas as pd

from rig import ROOT, Cost, checkout, compile_packages, python, shared, use_cores

CODES = "term=1,sub_grade=1,addr_state=1,verification_status=1,emp_length=1"
CUTOFF = 0.1
FLAGS = ["--label-column", "bad", "--scale", "std", "--eps", "0.1"]
REAL_COLUMNS = ["--categorical", CODES, "--integer", "auto", "--cutoff", str(CUTOFF)]
COPIES = 10
MAX_OVER_REVISION, MAX_TIME_GROWTH, MAX_MEMORY_GROWTH = 1.5, 11, 2


def calibrate(title: str, tree: Path, folder: Path, *arguments: object) -> Cost:
    compile_packages(tree)
    cost = python("-m", "guard", "calibrate", *arguments, *FLAGS, "-o", folder / title, cwd=tree)
    print(
        f"{title:18} {cost.wall_seconds:6.1f} s  {cost.cpu_seconds:6.1f} s of CPU  "
        f"{cost.peak_bytes / 1e6:5.0f} MB",
        flush=True,
    )
    return cost


def against(revision: str, model: Path, data: Path, folder: Path) -> bool:
    tree = checkout(revision, folder / "checkout")
    then = calibrate("the revision", tree, folder, model, data, *REAL_COLUMNS)
    now = calibrate("this tree", ROOT, folder, model, data, *REAL_COLUMNS)
    ratio = now.wall_seconds / then.wall_seconds
    print(f"over {revision}: {ratio:.2f} in time")
    return ratio <= MAX_OVER_REVISION


def with_more_rows(model: Path, data: Path, folder: Path) -> bool:
    rows = pd.read_csv(data)
    # Equal rows are attacked once, so each copy gets an income of its own.
    copies = (rows.assign(annual_inc=rows["annual_inc"] + number) for number in range(COPIES))
    pd.concat(copies).to_csv(many := folder / "many.csv", index=False)
    small = calibrate("its own rows", ROOT, folder, model, data, *REAL_COLUMNS)
    large = calibrate(f"{COPIES} times the rows", ROOT, folder, model, many, *REAL_COLUMNS)
    time = large.wall_seconds / small.wall_seconds
    memory = large.peak_bytes / small.peak_bytes
    print(f"growth: {time:.1f} in time, {memory:.2f} in memory")
    return time <= MAX_TIME_GROWTH and memory <= MAX_MEMORY_GROWTH


def main() -> int:
    print(f"lending_xgb on {use_cores(2)} cores")
    files = shared("tables/lending_xgb.onnx"), shared("tables/lending.csv")
    with tempfile.TemporaryDirectory() as folder:
        met = with_more_rows(*files, Path(folder))
        if revision := os.environ.get("AGAINST"):
            met &= against(revision, *files, Path(folder))
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
