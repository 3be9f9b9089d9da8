"""`guard verify`"""

import json
from pathlib import Path
from typing import Any

import click

from calibration.cli.options import eps_option, measuring_options, out_option


@click.command()
@eps_option
@out_option("OUT", "An .npz or .csv file. Only an .npz holds the examples.")
@click.option(
    "--max-nodes", type=int, default=1_000_000, metavar="N", help="Each row's budget, for trees."
)
# As `guard margins` has it. An .npz always gets the examples.
@click.option("--save-examples", is_flag=True, hidden=True, expose_value=False)
@measuring_options
def verify(out: Path, as_json: bool, **settings: Any) -> None:
    """Prove each row of DATA robust for MODEL, or find an adversarial example within eps."""
    from calibration.extra import needs_calibrate_extra

    with needs_calibrate_extra():
        from calibration.workflows.verify import verify

    result = verify(out=out, progress=True, **settings)
    reason = {"why_no_proofs": result.why_no_proofs}
    click.echo(json.dumps(result.counts | reason) if as_json else f"{result} Wrote {out}.")
