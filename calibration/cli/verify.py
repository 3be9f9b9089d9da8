"""`guard verify`"""

import json
from pathlib import Path
from typing import Any

import click

import calibration
from calibration.cli.options import (
    check_settings,
    data_argument,
    json_option,
    model_argument,
    out_option,
    setting_options,
)
from calibration.config import VerifySettings
from guard.cli.commands import Command


@click.command(
    cls=Command,
    examples={
        "Verify a tree model against 5% of each column's standard deviation.": (
            "guard verify model.json loans.csv --label-column bad --scale std --eps 0.05 -o "
            "verdicts.csv"
        ),
    },
)
@model_argument
@data_argument
@out_option(
    "OUT",
    "Write each row's verdict to this .npz or .csv file. Only an .npz file holds the adversarial "
    "examples.",
)
# Accepted because `guard margins` takes it. It changes nothing, since an .npz always has examples.
@click.option("--save-examples", is_flag=True, hidden=True, expose_value=False)
@setting_options(VerifySettings)
@json_option
def verify(model: Path, data: Path, out: Path, as_json: bool, **settings: Any) -> None:
    """A row is proven if no change within eps alters its decision, confirmed if an adversarial
    example within eps was found, and otherwise undecided.

    The keys of --json are rows, confirmed_rows, proven_rows, undecided_rows and why_no_proofs.
    """
    check_settings(VerifySettings, model, settings)
    result = calibration.verify(model, data, out=out, progress=True, **settings)
    reason = {"why_no_proofs": result.why_no_proofs}
    click.echo(json.dumps(result.counts | reason) if as_json else f"{result} Wrote {out}.")
