"""`guard audit`"""

import sys
from pathlib import Path
from typing import Any

import click

from calibration.cli.gates import SEGMENT_GATE, exit_if_failed, gate_options, take_limits
from calibration.cli.options import PATH, json_option, setting_options
from calibration.config import AuditSettings
from guard.atomic import check_writable, replacing_file
from guard.errors import GuardError, needs_extra

_FAILED = 1


@click.command()
@click.argument("bundle", type=PATH)
@click.argument("data", type=PATH)
@click.option(
    "--metrics-file",
    type=PATH,
    metavar="FILE.prom",
    help="Write Prometheus metrics too. The server exports those in its --capture folder.",
)
@click.option("--report", type=PATH, metavar="FILE.html", help="Write a page too.")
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
    """Attack DATA, to measure how many of its brittle rows BUNDLE really flags.

    DATA is a capture, or anything that calibration takes. Exits with 1 if recall is significantly
    below the promise, if much of a capture is uncovered, or if a gate fails.
    """

    if metrics_file is not None:
        if metrics_file.suffix != ".prom" or metrics_file.is_dir():
            raise GuardError(f"cannot write {metrics_file}; give a file name that ends in .prom")
        check_writable(metrics_file)
    with needs_extra("calibrate"):
        from calibration.audit import output, run
        from calibration.report.templates import check_page_path

    if report is not None:
        check_page_path(report)
    gates = take_limits(SEGMENT_GATE, keywords)
    result = run.audit(bundle, data, AuditSettings.of(keywords), gates)
    click.echo(output.to_json(result) if as_json else output.to_text(result))
    if metrics_file is not None:
        with replacing_file(metrics_file) as file:
            file.write(output.to_metrics(result))
    if report is not None:
        with replacing_file(report) as file:
            file.write(output.to_page(result).encode())
    exit_if_failed(result.gates)
    if result.verdict.outcome == "failed":
        sys.exit(_FAILED)
