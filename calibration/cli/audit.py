"""`guard audit`"""

import sys
from pathlib import Path
from typing import Any

import click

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
@setting_options(AuditSettings)
@json_option
def audit(
    bundle: Path, data: Path, metrics_file: Path | None, as_json: bool, **keywords: Any
) -> None:
    """Attack DATA, to measure how many of its brittle rows BUNDLE really flags.

    DATA is a capture, or anything that calibration takes. Exits with 1 if recall is significantly
    below the promise, or if much of a capture is uncovered.
    """

    if metrics_file is not None:
        if metrics_file.suffix != ".prom" or metrics_file.is_dir():
            raise GuardError(f"cannot write {metrics_file}; give a file name that ends in .prom")
        check_writable(metrics_file)
    with needs_extra("calibrate"):
        from calibration.audit import output, run

    result = run.audit(bundle, data, AuditSettings.of(keywords))
    click.echo(output.to_json(result) if as_json else output.to_text(result))
    if metrics_file is not None:
        with replacing_file(metrics_file) as file:
            file.write(output.to_metrics(result))
    if result.verdict.outcome == "failed":
        sys.exit(_FAILED)
