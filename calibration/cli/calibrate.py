"""`guard calibrate`"""

import shlex
from pathlib import Path
from typing import Any

import click

import calibration
from calibration.cli.gates import SEGMENT_GATE, exit_if_failed, gate_options, take_limits
from calibration.cli.options import (
    check_settings,
    data_argument,
    json_option,
    model_argument,
    out_option,
    setting_options,
)
from calibration.config import CalibrateSettings
from guard.bundle.folder import PAGE, beside
from guard.cli.commands import Command

_GATES = {
    "max_false_positive_rate": "the flagged share of the rows that are not brittle is above LIMIT",
    "max_flagged_ratio": "the share of all rows that are flagged is above LIMIT",
    "max_brittle_ratio": "the share of all rows that are brittle is above LIMIT",
    "min_tau": "Kendall's tau between the estimated and the measured margins is below LIMIT",
    "min_robust_accuracy": "robust accuracy, which needs labels, is below LIMIT",
    **SEGMENT_GATE,
}


@click.command(
    cls=Command,
    examples={
        "Calibrate an image model against changes of two pixel levels.": (
            "guard calibrate resnet.onnx photos --eps 2/255 --resize 256 --crop 224 --mean "
            "0.485,0.456,0.406 --std 0.229,0.224,0.225 -o resnet"
        ),
        "Calibrate a table model, with a tolerance for each column.": (
            "guard calibrate model.json loans.csv --label-column bad --tolerances tolerances.toml "
            "-o loans"
        ),
        "Calibrate a retrained model with an earlier bundle's settings.": (
            "guard calibrate retrained.onnx photos --like resnet -o resnet-2"
        ),
    },
)
@model_argument
@data_argument
@out_option(
    "BUNDLE",
    "Write the bundle to this folder. If a gate fails and the folder already holds a bundle, that "
    "one stays, and the new one goes to BUNDLE.failed.",
)
@setting_options(CalibrateSettings)
@gate_options(_GATES)
@json_option
def calibrate(model: Path, data: Path, out: Path, as_json: bool, **settings: Any) -> None:
    """The command attacks each row to measure its margin, which is the smallest change that flips
    its decision. It then fits a scorer that estimates margins cheaply, sets the flag's threshold
    and writes a report. Use rows that are like your traffic, and that the model was not trained on.

    Margins are kept, so a killed run resumes, and a run with a new eps reuses them.
    """
    gates = take_limits(_GATES, settings)
    check_settings(CalibrateSettings, model, settings)
    result = calibration.calibrate(model, data, out=out, gates=gates, progress=True, **settings)
    written = result.path or out
    page = beside(written, PAGE)
    click.echo(result.report.to_json() if as_json else f"\n{result}\n\nReport: {page}")
    if written != out:
        click.echo(f"guard: {out} is unchanged; the bundle that failed is {written}", err=True)
    exit_if_failed(result.report.gates)
    if not as_json:
        click.echo(f"Next: guard serve {shlex.quote(str(out))}")
