"""`guard compare`"""

from pathlib import Path
from typing import Any

import click

from calibration.cli.gates import SEGMENT_GATE, exit_if_failed, gate_options, take_limits
from calibration.cli.options import PATH, json_option, out_option, setting_options
from calibration.config import CompareSettings
from guard.errors import needs_extra

_GATES = {
    "max_changed_ratio": "more of the rows change their prediction",
    "max_newly_brittle_ratio": "more of the rows become brittle",
    "max_brittle_increase": "the brittle share rises by more",
    "max_flagged_increase": "the flagged share rises by more",
    "max_accuracy_drop": "accuracy falls by more",
    "max_robust_accuracy_drop": "robust accuracy falls by more",
    **SEGMENT_GATE,
}


@click.command()
@click.argument("old", type=PATH)
@click.argument("new", type=PATH)
@click.argument("data", type=PATH)
@out_option("OUT", "Write each row's outcome to this .npz or .csv file.", required=False)
@click.option("--report", type=PATH, metavar="FILE.html", help="Write a page, with pictures.")
@setting_options(CompareSettings)
@gate_options(_GATES)
@json_option
def compare(old: Path, new: Path, data: Path, as_json: bool, **settings: Any) -> None:
    """Attack the bundles OLD and NEW on the same DATA, and say what changed.

    It counts the rows that changed their prediction, became brittle or became robust. DATA is a
    capture, or anything that calibration takes.
    """

    with needs_extra("calibrate"):
        from calibration.report.comparison.text import summary
        from calibration.workflows.compare import compare

    gates = take_limits(_GATES, settings)
    result = compare(old, new, data, gates=gates, progress=True, **settings)
    if as_json:
        click.echo(result.to_json())
    else:
        click.echo(f"\n{summary(result)}\n")
        click.echo(f"Rows: {settings['out'] or 'give -o FILE.csv to have them'}")
        click.echo(f"Page: {settings['report'] or 'give --report FILE.html to have one'}")
    exit_if_failed(result.gates)
