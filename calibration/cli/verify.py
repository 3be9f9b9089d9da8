"""`guard verify`"""

import json
from pathlib import Path
from typing import Any

import click

import calibration
from calibration.cli.options import PATH, json_option, out_option, setting_options
from calibration.config import VerifySettings


@click.command()
@click.argument("model", type=PATH)
@click.argument("data", type=PATH)
@out_option("OUT", "An .npz or .csv file. Only an .npz holds the examples.")
# As `guard margins` has it. An .npz always gets the examples.
@click.option("--save-examples", is_flag=True, hidden=True, expose_value=False)
@setting_options(VerifySettings)
@json_option
def verify(out: Path, as_json: bool, **settings: Any) -> None:
    """Prove each row of DATA robust for MODEL, or find an adversarial example within eps."""
    result = calibration.verify(out=out, progress=True, **settings)
    reason = {"why_no_proofs": result.why_no_proofs}
    click.echo(json.dumps(result.counts | reason) if as_json else f"{result} Wrote {out}.")
