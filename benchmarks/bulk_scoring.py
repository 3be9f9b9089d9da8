"""`guard score` on a million rows, beside an earlier revision and plain ONNX Runtime.

Usage: python benchmarks/bulk_scoring.py [--revision REVISION] [--rows N] [--keep FOLDER]

The model is XGBoost's, with 200 trees of depth 6 on 30 columns, and is trained from a seed. Each
run is a process of its own that reads Parquet and writes a file, and its start and its workers
count. Memory is the highest sum over its processes. Exits 1 if a target is missed.
"""

import argparse
import contextlib
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from xgboost import XGBClassifier

import calibration
from guard.tensors import Array
from rig import ROOT, Cost, checkout, python

COLUMNS = [f"f{number}" for number in range(30)]
EPS = 0.02  # In standard deviations.
MOST_CPU, MOST_TIME, MOST_MEMORY = 0.5, 11, 1.2
_PLAIN = """
import sys, numpy, onnxruntime, pyarrow, pyarrow.parquet as pq
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(sys.argv[1], options)
scores = []
for batch in pq.ParquetFile(sys.argv[2]).iter_batches(8192, columns=sys.argv[4:]):
    x = numpy.column_stack(batch.columns).astype("f")
    scores.append(session.run(None, {session.get_inputs()[0].name: x})[0].reshape(len(x), -1))
pq.write_table(pyarrow.table({"score": numpy.concatenate(scores)[:, -1]}), sys.argv[3])
"""


def features(rows: int, seed: int) -> pd.DataFrame:
    x = np.random.default_rng(seed).standard_normal((rows, len(COLUMNS)), np.float32)
    return pd.DataFrame(x, columns=COLUMNS)


def labels(x: Array) -> Array:
    rng = np.random.default_rng(1)
    weights = rng.normal(size=x.shape[1]) / np.sqrt(1 + np.arange(x.shape[1]))
    logit = 2 * x @ weights + x[:, 0] * x[:, 1] + np.sin(2 * x[:, 2])
    return np.asarray(logit + rng.logistic(size=len(x)) > 0)


def prepare(folder: Path, sizes: list[int]) -> None:
    """The model, its bundle, and a file of each size with a single row group."""
    if not (folder / "bundle").exists():
        train = features(20_000, seed=0)
        model = XGBClassifier(n_estimators=200, max_depth=6, learning_rate=0.1, n_jobs=1)
        model.fit(train, labels(train.to_numpy())).save_model(folder / "model.json")
        sample, out = features(1000, seed=2), folder / "bundle"
        calibration.calibrate(folder / "model.json", sample, eps=EPS, scale="std", out=out)
    for rows in sizes:
        if not (path := folder / f"{rows}.parquet").exists():
            table = pa.table(features(rows, seed=3).assign(customer=np.arange(rows) + 2**60))
            pq.write_table(table, path, row_group_size=rows)


def score(folder: Path, rows: int, out: str, *flags: str) -> list[str]:
    data, bundle = folder / f"{rows}.parquet", folder / "bundle"
    return list(map(str, ["-m", "guard", "score", bundle, data, "-o", folder / out, *flags]))


def watched(arguments: list[str], code: Path) -> Cost:
    """As `rig.python`, with the memory of all its processes. A page that they share counts once."""
    start, before, peak = time.perf_counter(), psutil.Process().cpu_times(), 0
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with psutil.Popen([sys.executable, *arguments], cwd=code, **quiet) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(each.memory_full_info().pss for each in family))
            time.sleep(0.1)
    if process.returncode:
        sys.exit(f"python {' '.join(arguments)} failed")
    after = psutil.Process().cpu_times()
    cpu = sum(after[2:4]) - sum(before[2:4])  # The user and system times of children.
    return Cost(time.perf_counter() - start, cpu, peak)


def killed_run_leaves_nothing(folder: Path, rows: int) -> bool:
    """Kill a run once it has written rows. Neither its output nor its hidden file may open."""
    with subprocess.Popen(
        [sys.executable, *score(folder, rows, "killed.parquet")], cwd=ROOT
    ) as run:
        while run.poll() is None:
            if any(each.stat().st_size > 1000 for each in folder.glob(".killed.parquet.*.tmp")):
                run.kill()
            time.sleep(0.01)
    is_whole = False
    for path in folder.glob("*killed.parquet*"):
        with contextlib.suppress(pa.ArrowInvalid):
            is_whole |= pq.read_metadata(path) is not None
        path.unlink()
    return run.returncode == -signal.SIGKILL and not is_whole


def main(folder: Path, revision: str, rows: int) -> int:
    folder.mkdir(parents=True, exist_ok=True)
    tenth = rows // 10
    prepare(folder, [tenth, rows])
    files = folder / "bundle/model.onnx", folder / f"{rows}.parquet", folder / "plain.parquet"
    plain = python("-c", _PLAIN, *files, *COLUMNS)

    def show(what: str, cost: Cost) -> Cost:
        figures = f"{cost.cpu_seconds:8.1f}{cost.cpu_seconds / plain.cpu_seconds:12.2f}"
        print(f"{what:40}{figures}{cost.wall_seconds:8.1f}{cost.peak_bytes >> 20:7}", flush=True)
        return cost

    print(f"{f'{rows:,} rows':40}   CPU s  over plain  wall s    MiB")
    print(f"{'plain ONNX Runtime':40}{plain.cpu_seconds:8.1f}{1:12.2f}{plain.wall_seconds:8.1f}")
    with tempfile.TemporaryDirectory() as name:
        old = checkout(revision, Path(name))
        then = show(f"{revision}, to .npz", watched(score(folder, rows, "then.npz"), old))
    kept = "--keep-columns", "customer"
    now = show("now, to Parquet", watched(score(folder, rows, "now.parquet", *kept), ROOT))
    small = watched(score(folder, tenth, "tenth.parquet", *kept), ROOT)
    show("now, a tenth of the rows", small)
    show("now, --no-reasons", watched(score(folder, rows, "bare.parquet", "--no-reasons"), ROOT))

    ours, theirs = pd.read_parquet(folder / "now.parquet"), np.load(folder / "then.npz")
    shares = {name: f"{ours[name].mean():.2%}" for name in ("brittle", "confirmed", "proven")}
    differing = {
        name: int((ours[name] != theirs[name]).sum()) for name in ("prediction", "brittle")
    }
    print(f"\nshares of rows: {shares}\nrows that differ from {revision}: {differing}")
    ratios = {
        f"CPU over that of {revision}": (now.cpu_seconds / then.cpu_seconds, MOST_CPU),
        "CPU for ten times the rows": (now.cpu_seconds / small.cpu_seconds, MOST_TIME),
        "wall time for ten times the rows": (now.wall_seconds / small.wall_seconds, MOST_TIME),
        "memory for ten times the rows": (now.peak_bytes / small.peak_bytes, MOST_MEMORY),
    }
    for what, (ratio, most) in ratios.items():
        print(f"{what}: {ratio:.2f}, at most {most}")
    is_clean = killed_run_leaves_nothing(folder, rows)
    print(f"a killed run leaves no file that opens: {is_clean}")
    is_met = is_clean and all(ratio <= most for ratio, most in ratios.values())
    return int(not is_met or differing["prediction"] > 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--revision", default="4003a67")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--keep", type=Path, help="A folder for the model and the data, to reuse.")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main((given.keep or Path(scratch)).resolve(), given.revision, given.rows))
