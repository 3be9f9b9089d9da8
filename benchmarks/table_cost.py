"""Time and memory to calibrate the lending model: beside release 0.3, and on ten times the rows.

Usage: python benchmarks/table_cost.py [SHARED]
Release 0.3 can only freeze the codes. Here they are categories, and counts move by whole numbers.
The release also knows only the cut at 0.5, where too few rows flip for it to finish. So it gets the
same trees with their sum shifted, which puts our cut-off there.
Exits 1 over 1.5 times the release's time, or if ten times the rows take over 11 times the time or
twice the memory. It runs on two cores at most.
"""

import math
import sys
import tempfile
from pathlib import Path

import onnx
import pandas as pd

from rig import ROOT, Cost, python, released, shared, use_cores

CODES = "term,sub_grade,addr_state,verification_status,emp_length"
CUTOFF = 0.1
FLAGS = ["--label-column", "bad", "--scale", "std", "--eps", "0.1"]
REAL_COLUMNS = ["--categorical", CODES, "--integer", "auto", "--cutoff", str(CUTOFF)]
COPIES = 10
MAX_OVER_RELEASE, MAX_TIME_GROWTH, MAX_MEMORY_GROWTH = 1.5, 11, 2


def calibrate(title: str, tree: Path, folder: Path, *arguments: object) -> Cost:
    python("-m", "compileall", "-q", "guard", "calibration", cwd=tree)
    cost = python("-m", "guard", "calibrate", *arguments, *FLAGS, "-o", folder / title, cwd=tree)
    print(
        f"{title:18} {cost.wall_seconds:6.1f} s  {cost.cpu_seconds:6.1f} s of CPU  "
        f"{cost.peak_bytes / 1e6:5.0f} MB",
        flush=True,
    )
    return cost


def against_the_release(model: Path, data: Path, folder: Path) -> bool:
    shifted = onnx.load(model)
    (base,) = (each for each in shifted.graph.node[0].attribute if each.name == "base_values")
    base.floats[0] -= math.log(CUTOFF / (1 - CUTOFF))
    onnx.save(shifted, theirs := folder / "shifted.onnx")
    then = calibrate("release 0.3", released(folder), folder, theirs, data, "--freeze", CODES)
    now = calibrate("this tree", ROOT, folder, model, data, *REAL_COLUMNS)
    ratio = now.wall_seconds / then.wall_seconds
    print(f"over release 0.3: {ratio:.2f} in time")
    return ratio <= MAX_OVER_RELEASE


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
        met = [part(*files, Path(folder)) for part in (against_the_release, with_more_rows)]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
