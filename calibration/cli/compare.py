"""`guard compare`"""

from pathlib import Path
from typing import Any

import click

from calibration.cli.gates import SEGMENT_GATE, exit_if_failed, gate_options, take_limits
from calibration.cli.options import (
    PATH,
    argument,
    data_argument,
    json_option,
    option,
    out_option,
    setting_options,
)
from calibration.config import CompareSettings, Group
from guard.cli.commands import Command
from guard.errors import needs_extra

_GATES = {
    "max_changed_ratio": "the share of rows that change their prediction is above LIMIT",
    "max_newly_brittle_ratio": "the share of rows that become brittle is above LIMIT",
    "max_brittle_increase": "the share of brittle rows rises by more than LIMIT",
    "max_flagged_increase": "the share of flagged rows rises by more than LIMIT",
    "max_accuracy_drop": "accuracy, which needs labels, falls by more than LIMIT",
    "max_robust_accuracy_drop": "robust accuracy, which needs labels, falls by more than LIMIT",
    **SEGMENT_GATE,
}


@click.command(
    cls=Command,
    examples={
        "Fail a release whose brittle share rises by over one point.": (
            "guard compare resnet resnet-2 test.npz --report comparison.html "
            "--max-brittle-increase 0.01"
        ),
    },
)
@argument("old", meaning="The bundle of the model in use.")
@argument("new", meaning="The bundle of the model that is to replace it.")
@data_argument
@out_option("OUT", "Write each row's outcome to this .npz or .csv file.", required=False)
@option(
    "--report",
    group=Group.COMMON,
    type=PATH,
    metavar="FILE.html",
    help="Also write the result as a page, with charts and a few rows of your data.",
)
@setting_options(CompareSettings)
@gate_options(_GATES)
@json_option
def compare(old: Path, new: Path, data: Path, as_json: bool, **settings: Any) -> None:
    """The command counts the rows that changed their prediction, became brittle or became robust.
    It needs no labels. The bundles must have the same features, classes and threat model, so
    calibrate NEW with --like OLD.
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
