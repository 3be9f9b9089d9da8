"""`guard score` and `guard predict`: flags for data of any size, here or from a server."""

import json
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from calibration.cli import values
from calibration.cli.options import (
    PATH,
    argument,
    data_argument,
    json_option,
    option,
    out_option,
    setting_options,
)
from calibration.config import Group, ScoreSettings
from calibration.plurals import count_of
from guard.backends.devices import DEVICES
from guard.cli.commands import Command
from guard.errors import GuardError, quote
from guard.predictor import Guard

if TYPE_CHECKING:
    from guard.client import Client

_Command = TypeVar("_Command", bound=Callable[..., Any])

_OUTPUT_OPTIONS = (
    out_option(
        "OUT",
        "Write the rows to this .parquet, .csv or .npz file. By default they go to standard "
        "output, as CSV, or with --json as JSON.",
        required=False,
    ),
    option(
        "--keep-columns",
        group=Group.OUTPUT,
        metavar="NAME,...",
        multiple=True,
        callback=lambda _context, _option, given: tuple(values.names(given)),
        help="Copy these columns of a table to the front of the output, so that it needs no join.",
    ),
    option(
        "--scores/--no-scores",
        "with_scores",
        group=Group.OUTPUT,
        default=True,
        help="Write the model's own class scores too.",
    ),
    option(
        "--reasons/--no-reasons",
        "with_reasons",
        group=Group.OUTPUT,
        default=None,
        help="Name the columns whose change flips each row. This is on by default for a table, if "
        "the bundle can find adversarial examples.",
    ),
    option(
        "--explain",
        group=Group.OUTPUT,
        is_flag=True,
        help="Also write the changes that flip each row of a table, such as 'age 29 to 30'.",
    ),
    option(
        "--verify",
        group=Group.OUTPUT,
        is_flag=True,
        help="Seek an adversarial example or a proof for rows that would get only an estimate. "
        "For a network, that takes far longer than the flag does.",
    ),
)

_NAMED_COLUMNS = 5


def _output_options(command: _Command) -> _Command:
    for add_option in reversed(_OUTPUT_OPTIONS):
        command = add_option(command)
    return command


@click.command(
    cls=Command,
    examples={
        "Flag a large table, and keep each row's customer beside its flag.": (
            "guard score loans applications.parquet --keep-columns customer -o scores.parquet"
        ),
    },
)
@argument("bundle", meaning="The folder that `guard calibrate` wrote.")
@data_argument
@_output_options
@option(
    "--device",
    group=Group.HARDWARE,
    type=click.Choice(DEVICES),
    default="cpu",
    help="Run the model on this device. cuda needs the gpu extra.",
)
@option(
    "--workers",
    group=Group.HARDWARE,
    type=click.IntRange(min=1),
    metavar="N",
    help="Score in this many processes, each with its own copy of the model. By default there is "
    "one for each core, or a single one for small data or a GPU.",
)
@option(
    "--ray",
    group=Group.HARDWARE,
    metavar="local|ADDRESS",
    help="Score on Ray's CPUs, in place of --workers. local starts Ray on this machine, and an "
    "address joins a cluster.",
)
@setting_options(ScoreSettings)
@json_option
def score(bundle: Path, device: str, workers: int | None, ray: str | None, **given: Any) -> None:
    """Give DATA in the form that calibration took, since it is normalised for you. It may be larger
    than memory. A row that cannot be read or judged is flagged as uncovered, and the command says
    how many such rows there were.
    """
    if ray is not None and workers is not None:
        raise GuardError("--workers and --ray both say where the rows are scored; give only one")
    if ray is not None and device != "cpu":
        raise GuardError("--ray scores on CPUs; leave out --device, or --ray to use this GPU")
    # One thread takes a chunk here as in a worker, so that its result is the same anywhere.
    model = Guard.load(bundle, device=device, threads=1 if device == "cpu" else None)
    _run(model, workers=workers if device == "cpu" else workers or 1, ray=ray, **given)


@click.command(
    cls=Command,
    examples={
        "Flag a folder of images through a server on this machine.": (
            "guard predict 127.0.0.1:8001 photos -o flags.csv"
        ),
    },
)
@argument(
    "address", type=str, metavar="HOST:PORT", meaning="The gRPC address of a running `guard serve`."
)
@data_argument
@option(
    "--name",
    group=Group.COMMON,
    metavar="NAME",
    help="Call this model. It is required if the server has several.",
)
@option(
    "--tls",
    group=Group.TLS,
    is_flag=True,
    help="Connect over TLS. Each of the other TLS flags implies this.",
)
@option(
    "--tls-ca",
    group=Group.TLS,
    type=PATH,
    help="Trust the certificate authority in this PEM file, in place of the public ones.",
)
@option(
    "--tls-cert",
    group=Group.TLS,
    type=PATH,
    help="Show the server this PEM certificate, for mutual TLS.",
)
@option(
    "--tls-key",
    group=Group.TLS,
    type=PATH,
    help="Read the private key of --tls-cert from this PEM file.",
)
@_output_options
@setting_options(ScoreSettings)
@json_option
def predict(address: str, name: str | None, tls: bool, **given: Any) -> None:
    """The output is the same as that of `guard score`. Give DATA in the form that calibration took,
    since it is normalised for you. It may be larger than memory. A row that cannot be read or
    judged is flagged as uncovered, and the command says how many such rows there were.
    """
    from guard.client import Client
    from guard.tls import Tls

    files = [given.pop(f"tls_{part}") for part in ("ca", "cert", "key")]
    with Client(address, name, tls=Tls(*files) if tls or any(files) else None) as client:
        _run(client, workers=1, **given)


def _on_columns(at_fault: Counter[tuple[str, str]], reason: str) -> str:
    """An aside with the columns that most often gave rows this reason, and no value of theirs."""
    pairs = at_fault.most_common()
    named = [f"{count:,} in {quote(name)}" for (own, name), count in pairs if own == reason]
    if (more := len(named) - _NAMED_COLUMNS) > 0:
        named[_NAMED_COLUMNS:] = [f"and {count_of(more, 'more column')}"]
    return f" ({', '.join(named)})" if named else ""


def _run(model: "Guard | Client", data: Path, **given: Any) -> None:
    from calibration.workflows.score import Job, score

    settings = {name: given.pop(name) for name in given.keys() & ScoreSettings.declared().keys()}
    job = Job(**given, progress=True)
    totals = score(model, data, ScoreSettings.of(settings), job)
    rows, flagged = totals.counts["rows"], totals.counts["flagged_rows"]
    sentence = f"Flagged {flagged:,} of {rows:,} rows ({flagged / rows:.1%})."
    if reasons := totals.reasons:
        listed = ", ".join(
            f"{count:,} {reason}{_on_columns(totals.at_fault, reason)}"
            for reason, count in reasons.most_common()
        )
        some = count_of(reasons.total(), "is uncovered, and was", "are uncovered, and were")
        sentence += f" Of those, {some} not judged: {listed}."
    if job.out is not None:
        click.echo(json.dumps(totals.counts) if job.as_json else f"{sentence} Wrote {job.out}.")
    elif not job.as_json:
        click.echo(sentence, err=True)
