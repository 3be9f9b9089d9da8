"""Time and memory to calibrate the lending model: beside release 0.3, and on ten times the rows.

Usage: python benchmarks/table_cost.py [SHARED]
Release 0.3 can only freeze the codes. Here they are categories, and counts move by whole numbers.
Exits 1 over 1.5 times the release's time, or if ten times the rows take over 11 times the time or
twice the memory. It runs on two cores at most.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from rig import ROOT, python, released, shared, use_cores

CODES = "term,sub_grade,addr_state,verification_status,emp_length"
COPIES = 10
MAX_OVER_RELEASE, MAX_TIME_GROWTH, MAX_MEMORY_GROWTH = 1.5, 11, 2


def main() -> int:
    cores = use_cores(2)
    model, data = shared("tables/lending_xgb.onnx"), shared("tables/lending.csv")
    frozen = ["--freeze", CODES]
    real = ["--categorical", CODES, "--integer", "auto", "--cutoff", "0.1"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # Equal rows are attacked once, so each copy gets an income of its own.
        many = pd.concat([pd.read_csv(data)] * COPIES)
        many["annual_inc"] += np.arange(len(many)) // (len(many) // COPIES)
        many.to_csv(folder / "many.csv", index=False)
        # Few rows are near the cut at 0.5, so the release needs a larger eps to calibrate at all.
        runs = {
            "release 0.3": (released(folder), data, [*frozen, "--eps", "1"]),
            "this tree": (ROOT, data, [*real, "--eps", "0.1"]),
            f"{COPIES} times the rows": (ROOT, folder / "many.csv", [*real, "--eps", "0.1"]),
        }
        costs = []
        print(f"lending_xgb on {cores} cores")
        for title, (tree, rows, flags) in runs.items():
            python("-m", "compileall", "-q", "guard", "calibration", cwd=tree)
            flags = [*flags, "--label-column", "bad", "--scale", "std", "-o", str(folder / title)]
            costs.append(cost := python("-m", "guard", "calibrate", model, rows, *flags, cwd=tree))
            print(
                f"{title:18} {cost.wall_seconds:6.1f} s  {cost.cpu_seconds:6.1f} s of CPU  "
                f"{cost.peak_bytes / 1e6:5.0f} MB",
                flush=True,
            )
    then, now, large = costs
    over = now.wall_seconds / then.wall_seconds
    time, memory = large.wall_seconds / now.wall_seconds, large.peak_bytes / now.peak_bytes
    print(f"over release 0.3: {over:.2f}; growth: {time:.1f} in time, {memory:.2f} in memory")
    return int(over > MAX_OVER_RELEASE or time > MAX_TIME_GROWTH or memory > MAX_MEMORY_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
