"""`guard calibrate`"""

import shlex
from pathlib import Path
from typing import Any

import click

import calibration
from calibration.cli.gates import SEGMENT_GATE, exit_if_failed, gate_options, take_limits
from calibration.cli.options import PATH, json_option, out_option, setting_options
from calibration.config import CalibrateSettings
from guard.bundle.folder import PAGE, beside

_GATES = {
    "max_false_positive_rate": "more of the rows that are not brittle are flagged",
    "max_flagged_ratio": "more of all rows are flagged",
    "max_brittle_ratio": "more of all rows are brittle",
    "min_tau": "the scorer's Kendall's tau is lower",
    "min_robust_accuracy": "robust accuracy is lower",
    **SEGMENT_GATE,
}


@click.command()
@click.argument("model", type=PATH)
@click.argument("data", type=PATH)
@out_option("BUNDLE", "The folder to write.")
@setting_options(CalibrateSettings)
@gate_options(_GATES)
@json_option
def calibrate(model: Path, data: Path, out: Path, as_json: bool, **settings: Any) -> None:
    """Measure MODEL's margins on DATA, and write a bundle to serve.

    MODEL is an ONNX or .pt2 file, XGBoost's or LightGBM's own file, an MLflow folder, hf:ORG/NAME
    or a folder that save_pretrained wrote, package.module:factory, or a bundle. DATA is a folder
    of images, an .npy file, an .npz with x and optional labels y, a CSV, TSV or Parquet file, or a
    capture.
    """
    gates = take_limits(_GATES, settings)
    result = calibration.calibrate(model, data, out=out, gates=gates, progress=True, **settings)
    written = result.path or out
    page = beside(written, PAGE)
    click.echo(result.report.to_json() if as_json else f"\n{result}\n\nReport: {page}")
    if written != out:
        click.echo(f"guard: {out} is unchanged; the bundle that failed is {written}", err=True)
    exit_if_failed(result.report.gates)
    if not as_json:
        click.echo(f"Next: guard serve {shlex.quote(str(out))}")
