"""`guard calibrate`"""

import shlex
from pathlib import Path
from typing import Any

import click

from guard.cli.options import measuring_options, number, out_option


@click.command()
@click.option(
    "--eps",
    type=number,
    required=True,
    help="A row is brittle if a change this large, in data units, flips it. Such as 2/255.",
)
@out_option("BUNDLE", "The folder to write.")
@click.option("--recall", type=number, default="0.95", help="The share of brittle inputs to flag.")
@click.option("--confidence", type=number, default="0.95", help="How sure that promise is.")
@click.option(
    "--scorer",
    type=click.Choice(["auto", "logit", "pseudo"]),
    default="auto",
    help="auto keeps the learned pseudo-margin if it beats the logit margin.",
)
@measuring_options
def calibrate(model: Path, data: Path, out: Path, as_json: bool, **settings: Any) -> None:
    """Measure MODEL's margins on DATA, and write a bundle to serve.

    MODEL is an ONNX classifier. DATA is an .npy file, an .npz with x and optional labels y, or a
    folder of images.
    """
    from calibration.extra import needs_calibrate_extra

    with needs_calibrate_extra():
        from calibration.pipeline import calibrate

    result = calibrate(model, data, out=out, progress=True, **settings)
    if as_json:
        click.echo(result.report.to_json())
    else:
        click.echo(f"\n{result}\n\nNext: guard serve {shlex.quote(str(out))}")
