"""`guard robust-accuracy`"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

import calibration
from calibration.cli.options import (
    check_settings,
    data_argument,
    json_option,
    model_argument,
    setting_options,
)
from calibration.config import RobustAccuracySettings
from guard.cli.commands import Command


@click.command(
    cls=Command,
    examples={
        "Estimate robust accuracy from attacks on 200 rows.": (
            "guard robust-accuracy model.onnx test.npz --eps 2/255 --attack-rows 200"
        ),
    },
)
@model_argument
@data_argument
@setting_options(RobustAccuracySettings)
@json_option
def robust_accuracy(model: Path, data: Path, as_json: bool, **settings: Any) -> None:
    """Robust accuracy is the share of rows that are classified rightly and are not brittle, so DATA
    needs labels. The interval is for the figure that attacking every row would give.

    The keys of --json are robust_accuracy, interval, confidence, accuracy, rows, attacked_rows,
    not_found_rows, norm and eps.
    """
    check_settings(RobustAccuracySettings, model, settings)
    result = calibration.robust_accuracy(model, data, progress=True, **settings)
    click.echo(json.dumps(asdict(result)) if as_json else result)
