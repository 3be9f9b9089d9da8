"""`guard audit`"""

import sys
from pathlib import Path
from typing import Any

import click

from calibration.cli.options import (
    EFFORTS,
    PATH,
    json_option,
    limit_option,
    place_options,
    reading_options,
)
from guard.atomic import check_writable, replacing_file
from guard.errors import GuardError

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
@click.option("--name", help="The model's name.  [default: the capture's, or the bundle folder's]")
@click.option(
    "--sidecar/--no-sidecar",
    default=None,
    help="Audit the scorer that a sidecar serves.  [default: as the capture was served]",
)
@click.option("--effort", type=EFFORTS, help="The attack's.  [default: the bundle's]")
@click.option(
    "--full",
    is_flag=True,
    help="Give every row the full attack. By default each is only settled at eps.",
)
@click.option(
    "--prove",
    type=click.IntRange(min=0),
    default=0,
    metavar="N",
    help="Try proofs on N random rows of a network. Trees always get them.",
)
@reading_options
@limit_option
@place_options
@json_option
def audit(
    bundle: Path,
    data: Path,
    metrics_file: Path | None,
    device: str,
    ray: str | None,
    as_json: bool,
    name: str | None,
    sidecar: bool | None,
    effort: str | None,
    limit: int | None,
    full: bool,
    prove: int,
    **options: Any,
) -> None:
    """Attack DATA, to measure how many of its brittle rows BUNDLE really flags.

    DATA is a capture, or anything that calibration takes. Exits with 1 if recall is significantly
    below the promise, or if much of a capture is uncovered.
    """
    from calibration.extra import needs_calibrate_extra

    if metrics_file is not None:
        if metrics_file.suffix != ".prom" or metrics_file.is_dir():
            raise GuardError(f"cannot write {metrics_file}; give a file name that ends in .prom")
        check_writable(metrics_file)
    with needs_calibrate_extra():
        from calibration.audit import output, run
        from calibration.data.reading import Reading
        from calibration.running.work import Place

    place, reading = Place(device, ray), Reading.of(options)
    result = run.audit(
        bundle,
        data,
        place,
        reading,
        name=name,
        sidecar=sidecar,
        effort=effort,
        limit=limit,
        full=full,
        prove=prove,
    )
    click.echo(output.to_json(result) if as_json else output.to_text(result))
    if metrics_file is not None:
        with replacing_file(metrics_file) as file:
            file.write(output.to_metrics(result))
    if result.verdict.outcome == "failed":
        sys.exit(_FAILED)
