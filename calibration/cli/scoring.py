"""`guard score` and `guard predict`: flags for data of any size, here or from a server."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from calibration.cli import values
from calibration.cli.options import PATH, json_option, out_option, setting_options
from calibration.config import ScoreSettings
from guard.backends.devices import DEVICES
from guard.errors import GuardError
from guard.predictor import Guard

if TYPE_CHECKING:
    from guard.client import Client

_Command = TypeVar("_Command", bound=Callable[..., Any])

_OUTPUT_OPTIONS = (
    out_option(
        "OUT",
        "A .parquet, .csv or .npz file. Without it, the rows go to standard output.",
        required=False,
    ),
    click.option(
        "--keep-columns",
        metavar="NAME,...",
        multiple=True,
        callback=lambda _context, _option, given: tuple(values.names(given)),
        help="A table's columns to copy to the output.",
    ),
    click.option(
        "--scores/--no-scores", "with_scores", default=True, help="Write the model's own scores."
    ),
    click.option(
        "--reasons/--no-reasons",
        "with_reasons",
        default=None,
        help="Name the columns that flip each row.  [default: for a table, if the bundle can]",
    ),
    click.option(
        "--explain",
        is_flag=True,
        help="Also write the changes that flip each row, with their values.",
    ),
    click.option(
        "--verify",
        is_flag=True,
        help="Seek an example or a proof for the rows that would be only estimated.",
    ),
)


def _output_options(command: _Command) -> _Command:
    for option in reversed(_OUTPUT_OPTIONS):
        command = option(command)
    return command


@click.command()
@click.argument("bundle", type=PATH)
@click.argument("data", type=PATH)
@_output_options
@click.option("--device", type=click.Choice(DEVICES), default="cpu")
@click.option(
    "--workers",
    type=click.IntRange(min=1),
    metavar="N",
    help="The processes that score.  [default: one for each core, unless the data is small]",
)
@click.option(
    "--ray", metavar="local|ADDRESS", help="Start Ray on this machine, or join a cluster."
)
@setting_options(ScoreSettings)
@json_option
def score(bundle: Path, device: str, workers: int | None, ray: str | None, **given: Any) -> None:
    """Flag each row of DATA with BUNDLE, without a server."""
    if ray is not None and workers is not None:
        raise GuardError("--workers and --ray both say where the rows are scored; give only one")
    if ray is not None and device != "cpu":
        raise GuardError("--ray scores on CPUs; leave out --device, or --ray to use this GPU")
    # One thread takes a chunk here as in a worker, so that its result is the same anywhere.
    model = Guard.load(bundle, device=device, threads=1 if device == "cpu" else None)
    _run(model, workers=workers if device == "cpu" else workers or 1, ray=ray, **given)


@click.command()
@click.argument("address", metavar="HOST:PORT")
@click.argument("data", type=PATH)
@click.option("--name", help="The model, where the server has several.")
@click.option("--tls", is_flag=True, help="Use TLS. The next three imply it.")
@click.option("--tls-ca", type=PATH, help="Who vouches for the server.  [default: the public ones]")
@click.option("--tls-cert", type=PATH, help="Our own certificate, for mutual TLS.")
@click.option("--tls-key", type=PATH, help="Its key.")
@_output_options
@setting_options(ScoreSettings)
@json_option
def predict(address: str, name: str | None, tls: bool, **given: Any) -> None:
    """Send DATA to a running `guard serve`, normalised as it was in calibration."""
    from guard.client import Client
    from guard.tls import Tls

    files = [given.pop(f"tls_{part}") for part in ("ca", "cert", "key")]
    with Client(address, name, tls=Tls(*files) if tls or any(files) else None) as client:
        _run(client, workers=1, **given)


def _run(model: "Guard | Client", data: Path, **given: Any) -> None:
    from calibration.workflows.score import Job, score

    settings = {name: given.pop(name) for name in given.keys() & ScoreSettings.declared().keys()}
    job = Job(**given, progress=True)
    totals = score(model, data, ScoreSettings.of(settings), job)
    rows, flagged = totals.counts["rows"], totals.counts["flagged_rows"]
    sentence = f"Flagged {flagged:,} of {rows:,} rows ({flagged / rows:.1%})."
    if reasons := totals.reasons:
        listed = ", ".join(f"{count:,} {reason}" for reason, count in reasons.most_common())
        sentence += f" Of those, {reasons.total():,} are uncovered, and were not judged: {listed}."
    if job.out is not None:
        click.echo(json.dumps(totals.counts) if job.as_json else f"{sentence} Wrote {job.out}.")
    elif not job.as_json:
        click.echo(sentence, err=True)
