"""`guard robust-accuracy`"""

import json
from dataclasses import asdict
from typing import Any

import click

import calibration
from calibration.cli.options import PATH, json_option, setting_options
from calibration.config import RobustAccuracySettings


@click.command()
@click.argument("model", type=PATH)
@click.argument("data", type=PATH)
@setting_options(RobustAccuracySettings)
@json_option
def robust_accuracy(as_json: bool, **settings: Any) -> None:
    """Estimate MODEL's robust accuracy on labelled DATA, attacking only a part of it."""
    result = calibration.robust_accuracy(progress=True, **settings)
    click.echo(json.dumps(asdict(result)) if as_json else result)
