"""`guard audit`"""

import sys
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
    setting_options,
)
from calibration.config import AuditSettings, Group
from guard.atomic import check_writable, replacing_file
from guard.cli.commands import FAILED, Command
from guard.errors import GuardError, needs_extra


@click.command(
    cls=Command,
    examples={
        "Audit last week's traffic, and let the server export the result.": (
            "guard audit resnet capture --since 7d --metrics-file capture/audit.prom"
        ),
    },
)
@argument("bundle", meaning="The folder that `guard calibrate` wrote.")
@data_argument
@option(
    "--metrics-file",
    group=Group.COMMON,
    type=PATH,
    metavar="FILE.prom",
    help="Also write the result as Prometheus metrics to this file. A server exports the .prom "
    "files that lie directly in its --capture folder.",
)
@option(
    "--report",
    group=Group.COMMON,
    type=PATH,
    metavar="FILE.html",
    help="Also write the result as a page, with a chart for each column of --segments. The page "
    "holds no row of the data.",
)
@setting_options(AuditSettings)
@gate_options(SEGMENT_GATE)
@json_option
def audit(
    bundle: Path,
    data: Path,
    metrics_file: Path | None,
    report: Path | None,
    as_json: bool,
    **keywords: Any,
) -> None:
    """The command flags each row as the server does, attacks it, and prints the flag's recall and
    false-positive rate with 95% intervals. It needs no labels, and leaves out the rows that
    calibration used. DATA is usually a server's capture.

    It exits with 1 if the recall is significantly below the promise, if significantly more than 5%
    of the rows are uncovered, if the verified scorer missed a row, or if a gate fails. An audit
    that is inconclusive, as with too few brittle rows, exits with 0.
    """

    if metrics_file is not None:
        if metrics_file.suffix != ".prom" or metrics_file.is_dir():
            raise GuardError(f"cannot write {metrics_file}; give a file name that ends in .prom")
        check_writable(metrics_file)
    gates = take_limits(SEGMENT_GATE, keywords)
    settings = AuditSettings.of(keywords)
    with needs_extra("calibrate"):
        from calibration.audit import output, run
        from calibration.report.templates import check_page_path

    if report is not None:
        check_page_path(report)
    result = run.audit(bundle, data, settings, gates)
    click.echo(output.to_json(result) if as_json else output.to_text(result))
    if metrics_file is not None:
        with replacing_file(metrics_file) as file:
            file.write(output.to_metrics(result))
    if report is not None:
        with replacing_file(report) as file:
            file.write(output.to_page(result).encode())
    exit_if_failed(result.gates)
    if result.verdict.outcome == "failed":
        sys.exit(FAILED)
