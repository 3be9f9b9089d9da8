"""`guard robust-accuracy`"""

import json
from dataclasses import asdict
from typing import Any

import click

from calibration.cli.options import eps_option, measuring_options
from calibration.cli.values import number


@click.command()
@eps_option
@click.option("--attack-rows", type=int, default=500, metavar="N", help="How many rows to attack.")
@click.option("--confidence", type=number, default="0.95", help="Of the interval.")
@measuring_options
def robust_accuracy(as_json: bool, **settings: Any) -> None:
    """Estimate MODEL's robust accuracy on labelled DATA, attacking only a part of it."""
    from calibration.extra import needs_calibrate_extra

    with needs_calibrate_extra():
        from calibration.workflows.robust_accuracy import robust_accuracy

    result = robust_accuracy(progress=True, **settings)
    click.echo(json.dumps(asdict(result)) if as_json else result)
