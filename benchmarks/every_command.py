"""The CPU of each command and Python entry point, on tiny and large data, beside ONNX Runtime.

Usage: [ONLY=REGEX] python benchmarks/every_command.py [SHARED]

The models are a convolutional network on CIFAR-10, and XGBoost and a scikit-learn pipeline with
logistic regression on a table of 30 columns that is drawn from a seed. The large data has ten times
the rows of a usual calibration. Each job runs in a new process, so its start-up counts. The peer
loads the same rows as one array and runs the bundle's graph on them once. ONLY picks the jobs whose
"model job" it matches, such as "trees guard verify".
"""

import os
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import joblib
import numpy as np
import pandas as pd
import psutil
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from xgboost import XGBClassifier

from guard import Guard
from guard.bundle.folder import MODEL, PROBES, read_bundle
from guard.protocol.infer_types import InferRequest, Tensor
from rig import compile_packages, python, shared, use_cores
from servers.launch import launched

TINY_ROWS = 10
FEWEST_TO_CALIBRATE = 400  # A threshold needs 59 brittle rows.
IMAGE_ROWS, TABLE_ROWS, COLUMNS = 1000, 2000, 30  # Of a usual calibration.

PLAIN_INFERENCE = """
import os, sys
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import numpy, onnxruntime
session, rows = onnxruntime.InferenceSession(sys.argv[1]), numpy.load(sys.argv[2])
for start in range(0, len(rows), 256):
    session.run(None, {session.get_inputs()[0].name: rows[start : start + 256]})
"""


class Subject(NamedTuple):
    """A model, the files of its data by their number of rows, and its settings."""

    name: str
    model: Path
    data: dict[int, Path]
    usual_rows: int
    settings: dict[str, Any]
    labels: dict[str, Any]  # The settings that say where the labels are.


def sizes(usual_rows: int) -> tuple[int, ...]:
    return TINY_ROWS, FEWEST_TO_CALIBRATE, usual_rows, 10 * usual_rows


def subjects(folder: Path) -> Iterator[Subject]:
    images = np.load(shared("data/cifar10_test.npz"))
    files = {rows: folder / f"{rows}.npz" for rows in sizes(IMAGE_ROWS)}
    for rows, file in files.items():
        some = slice(-rows, None) if rows == IMAGE_ROWS else slice(rows)  # An audit needs others.
        np.savez(file, x=images["x"][some], y=images["y"][some])
    settings = {"eps": 2 / 255, "mean": (0.485, 0.456, 0.406), "std": 0.225}
    yield Subject("images", shared("models/cifar_base_kw.onnx"), files, IMAGE_ROWS, settings, {})

    x, y = make_classification(13 * TABLE_ROWS, COLUMNS, n_informative=12, random_state=0)
    frame = pd.DataFrame(x.round(4)).add_prefix("column_")
    files = {rows: folder / f"{rows}.csv" for rows in sizes(TABLE_ROWS)}
    for rows, file in files.items():
        start = 10 * TABLE_ROWS if rows == TABLE_ROWS else 0
        frame.assign(label=y)[start : start + rows].to_csv(file, index=False)
    training = frame[11 * TABLE_ROWS :], y[11 * TABLE_ROWS :]
    trees, linear = folder / "trees.json", folder / "linear.joblib"
    XGBClassifier(n_estimators=200, max_depth=6, learning_rate=0.1).fit(*training).save_model(trees)
    joblib.dump(make_pipeline(StandardScaler(), LogisticRegression()).fit(*training), linear)
    labels = {"label_column": "label"}
    yield Subject("trees", trees, files, TABLE_ROWS, {"eps": 0.1}, labels)
    yield Subject("linear", linear, files, TABLE_ROWS, {"eps": 0.3, "trust_model": True}, labels)


def flags(settings: dict[str, Any]) -> list[str]:
    """Keywords of Python as the flags of a command."""
    spelt = []
    for name, value in settings.items():
        text = ",".join(map(str, value)) if isinstance(value, tuple) else value
        spelt.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={text}"))
    return spelt


def guard(*arguments: object) -> float:
    return python("-m", "guard", *arguments).cpu_seconds


def offline_jobs(subject: Subject, bundle: Path, rows: int, out: Path) -> dict[str, list[object]]:
    """The arguments of Python for each job that needs no server."""
    model, data, labels = subject.model, subject.data[rows], subject.labels
    enough = subject.data[max(rows, FEWEST_TO_CALIBRATE)]
    settings = subject.settings | labels
    without_eps = {name: value for name, value in settings.items() if name != "eps"}
    commands: dict[str, list[object]] = {
        "tolerances": [data, *flags(labels), "-o", out / "tolerances.toml"],
        "calibrate": [model, enough, *flags(settings), "-o", out / "bundle"],
        "margins": [model, data, *flags(without_eps), "-o", out / "margins.npz"],
        "verify": [model, data, *flags(settings), "-o", out / "verified.npz"],
        "robust-accuracy": [model, data, *flags(settings)],
        "audit": [bundle, enough, *flags(labels)],
        "compare": [bundle, bundle, data, *flags(labels), "--report", out / "compared.html"],
        "score": [bundle, data, "-o", out / "scores.parquet"],
    }
    if not labels:
        del commands["tolerances"]
    calls = {
        "calibrate": ((model, enough), settings),
        "verify": ((model, data), settings),
        "robust_accuracy": ((model, data), settings),
        "compare": ((bundle, bundle, data), labels),
    }
    jobs = {f"guard {name}": ["-m", "guard", name, *rest] for name, rest in commands.items()}
    for name, (paths, keywords) in calls.items():
        call = f"calibration.{name}(*{list(map(str, paths))}, **{keywords})"
        jobs[f"calibration.{name}"] = ["-c", f"import calibration; {call}"]
    jobs["Guard.predict"] = ["-c", predicting(f"Guard.load({str(bundle)!r})", data)]
    return jobs


def predicting(opening: str, data: Path) -> str:
    """A program that reads the rows as a user would, and has them flagged."""
    reading = (
        f"import pandas; rows = pandas.read_csv({str(data)!r})"
        if data.suffix == ".csv"
        else f"import numpy; rows = numpy.load({str(data)!r})['x']"
    )
    return f"{reading}; import guard; it = guard.{opening}; it.predict(it.prepare(rows))"


def own_inputs(bundle: Path) -> InferRequest:
    """A request for one of the bundle's probes. A table's model takes an input for each column."""
    contents = read_bundle(bundle)
    spec, row = contents.manifest.model, contents.arrays(PROBES)["input"][:1]
    inputs = spec.input_map.inputs(spec.input, row)
    return InferRequest(bundle.name, [Tensor.of(*each) for each in inputs.items()])


def served_jobs(bundle: Path, data: Path, out: Path) -> dict[str, float]:
    """The CPU seconds of each job that needs a server. A client's include the server's."""
    seconds, request = {}, own_inputs(bundle)
    with launched("guard", bundle, request=request) as running:

        def used() -> float:
            return float(sum(psutil.Process(running.pid).cpu_times()[:2]))

        seconds["guard serve, until it answers"] = before = used()
        client = guard("predict", running.address, data, "-o", out / "predicted.csv")
        seconds["guard predict"] = client + used() - before
        before = used()
        client = python("-c", predicting(f"Client({running.address!r})", data)).cpu_seconds
        seconds["Client.predict"] = client + used() - before
    with launched("guard", bundle, "--review-inputs", out / "kept", request=request) as running:
        guard("predict", running.address, data, "-o", out / "predicted.csv")
    seconds["guard review"] = guard("review", out / "kept", "-o", out / "review.html")
    return seconds


def plain_inference(bundle: Path, data: Path, out: Path) -> float:
    rows = pd.read_csv(data) if data.suffix == ".csv" else np.load(data)["x"]
    np.save(out / "rows.npy", Guard.load(bundle).prepare(rows))
    (out / MODEL).write_bytes(read_bundle(bundle).files[MODEL])
    return python("-c", PLAIN_INFERENCE, out / MODEL, out / "rows.npy").cpu_seconds


def measure(subject: Subject, folder: Path, only: str) -> None:
    bundle, usual = folder / subject.name, subject.data[subject.usual_rows]
    guard(
        "calibrate", subject.model, usual, *flags(subject.settings | subject.labels), "-o", bundle
    )
    columns = []
    for rows in (TINY_ROWS, 10 * subject.usual_rows):
        (out := folder / f"{subject.name}-{rows}").mkdir()
        seconds = {"ONNX Runtime": plain_inference(bundle, subject.data[rows], out)}
        for job, arguments in offline_jobs(subject, bundle, rows, out).items():
            if re.search(only, f"{subject.name} {job}"):
                seconds[job] = python(*arguments).cpu_seconds
                print(f"{subject.name}, {rows} rows, {job}: {seconds[job]:.2f} s", file=sys.stderr)
        if re.search(only, f"{subject.name} guard serve, guard predict, guard review, Client"):
            seconds |= served_jobs(bundle, subject.data[rows], out)
        columns.append(seconds)
    print(
        f"\n{subject.name:30}{TINY_ROWS:>8,} rows   ratio{10 * subject.usual_rows:>8,} rows   ratio"
    )
    for job in columns[0]:
        cells = (f"{each[job]:11.2f} s{each[job] / each['ONNX Runtime']:8.1f}" for each in columns)
        print(f"{job:30}", *cells, sep="", flush=True)


def main(folder: Path) -> None:
    only = os.environ.get("ONLY", "")
    compile_packages()
    print(f"CPU seconds on {use_cores(2)} cores, and their ratio to ONNX Runtime's")
    if re.search(only, "guard demo"):
        print(f"guard demo takes {guard('demo'):.1f} s")
    for subject in subjects(folder):
        measure(subject, folder, only)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
