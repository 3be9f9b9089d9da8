"""The CPU of reading rows, beside the library that holds them.

Usage: python benchmarks/reading_cost.py

Tables are made from a seed. `Guard.prepare` on a frame is held against selecting its columns and
converting them to numpy, and `guard score` on a file against pandas reading and writing it.
"""

import contextlib
import io
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
from skl2onnx import to_onnx
from sklearn.linear_model import LogisticRegression

import calibration
from guard import Guard
from guard.cli import main as guard
from rig import use_cores

WIDTHS, ROWS = (12, 120), (1, 50_000)


def seconds(function: Callable[[], object]) -> float:
    timer = timeit.Timer(function, timer=time.process_time)
    count, _ = timer.autorange()
    return min(timer.repeat(3, count)) / count


def by_its_library(frame: Any, names: list[str]) -> object:
    return np.asarray(frame.select(names) if isinstance(frame, pa.Table) else frame[names])


def by_pandas(path: Path) -> None:
    rows = pd.read_csv(path) if path.suffix == ".csv" else pd.read_parquet(path)
    rows.iloc[:, :5].to_csv(path.with_name("theirs.csv"))


def by_score(bundle: Path, path: Path) -> None:
    with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()):
        guard(
            ["score", "--no-reasons", str(bundle), str(path), "-o", str(path.with_name("ours.csv"))]
        )


def show(what: str, ours: Callable[[], object], theirs: Callable[[], object]) -> None:
    cost = seconds(ours)
    print(f"{what:<40}{1e3 * cost:>10.2f} ms{cost / seconds(theirs):>8.1f} times")


def measure(folder: Path, width: int) -> None:
    rng = np.random.default_rng(0)
    whole = pd.DataFrame(rng.normal(size=(max(ROWS), width)).round(5)).add_prefix("f")
    x, names, bundle = whole[:500].to_numpy("f"), list(map(str, whole)), folder / "bundle"
    model = to_onnx(LogisticRegression().fit(x, whole["f0"][:500] > 0), x)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    options: dict[str, Any] = {"eps": 0.3, "scorer": "logit", "only_eps": True, "columns": names}
    calibration.calibrate(folder / "model.onnx", whole[:500], out=bundle, **options)
    loaded = Guard.load(bundle)
    for rows in ROWS:
        frame = whole.iloc[:rows, ::-1].copy()
        size = f"{rows:,} by {width}"
        frames = {"pandas": frame, "Polars": pl.from_pandas(frame), "Arrow": pa.table(frame)}
        for name, each in frames.items():
            ours, theirs = partial(loaded.prepare, each), partial(by_its_library, each, names)
            show(f"prepare, {name}, {size}", ours, theirs)
        frame.to_csv(folder / "rows.csv", index=False)
        frame.to_parquet(folder / "rows.parquet")
        for path in (folder / "rows.csv", folder / "rows.parquet"):
            show(
                f"score, {path.suffix}, {size}",
                partial(by_score, bundle, path),
                partial(by_pandas, path),
            )


if __name__ == "__main__":
    use_cores(1)
    with tempfile.TemporaryDirectory() as name:
        for width in WIDTHS:
            measure(Path(name), width)
