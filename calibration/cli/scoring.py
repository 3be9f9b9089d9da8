"""`guard score` and `guard predict`: flags for a file of data, in this process or from a server."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import click
import numpy as np

from calibration.cli.options import PATH, json_option, out_option, setting_options
from calibration.config import ScoreSettings
from guard.backends.devices import DEVICES
from guard.bundle.decision import EXEMPT
from guard.client import Client
from guard.predictor import Guard
from guard.tls import Tls

_OUT_HELP = "An .npz or .csv file. Without it, the rows go to standard output."
_reasons_option = click.option(
    "--reasons/--no-reasons",
    "with_reasons",
    default=None,
    help="Name the columns that flip each row.  [default: for a table, if the bundle can]",
)
_explain_option = click.option(
    "--explain", is_flag=True, help="Also write the changes that flip each row, with their values."
)


@click.command()
@click.argument("bundle", type=PATH)
@click.argument("data", type=PATH)
@out_option("OUT", _OUT_HELP, required=False)
@click.option("--device", type=click.Choice(DEVICES), default="cpu")
@_reasons_option
@_explain_option
@setting_options(ScoreSettings)
@json_option
def score(bundle: Path, device: str, **job: Any) -> None:
    """Flag each row of DATA with BUNDLE, without a server."""
    _run(Guard.load(bundle, device=device), **job)


@click.command()
@click.argument("address", metavar="HOST:PORT")
@click.argument("data", type=PATH)
@click.option("--name", help="The model, where the server has several.")
@click.option("--tls", is_flag=True, help="Use TLS. The next three imply it.")
@click.option("--tls-ca", type=PATH, help="Who vouches for the server.  [default: the public ones]")
@click.option("--tls-cert", type=PATH, help="Our own certificate, for mutual TLS.")
@click.option("--tls-key", type=PATH, help="Its key.")
@out_option("OUT", _OUT_HELP, required=False)
@_reasons_option
@_explain_option
@setting_options(ScoreSettings)
@json_option
def predict(address: str, name: str | None, tls: bool, **job: Any) -> None:
    """Send DATA to a running `guard serve`, normalised as it was in calibration."""
    files = [job.pop(f"tls_{part}") for part in ("ca", "cert", "key")]
    with Client(address, name, tls=Tls(*files) if tls or any(files) else None) as client:
        _run(client, **job)


def _run(
    model: Guard | Client,
    data: Path,
    out: Path | None,
    as_json: bool,
    with_reasons: bool | None,
    explain: bool,
    **keywords: Any,
) -> None:
    from calibration.data.tables import check_table_path, header, to_csv, write_table
    from calibration.workflows.score import score_rows

    if out is not None:
        check_table_path(out, data)
    settings = ScoreSettings.of(keywords)
    columns = score_rows(model, data, settings, with_reasons=with_reasons, explain=explain)
    rows, flagged = len(columns["brittle"]), int(columns["brittle"].sum())
    reasons = Counter(columns["reason"][columns["uncovered"]].tolist())
    counts = {"rows": rows, "flagged_rows": flagged, "uncovered_rows": reasons.total()}
    sentence = f"Flagged {flagged:,} of {rows:,} rows ({flagged / rows:.1%})."
    if reasons:
        listed = ", ".join(f"{count:,} {reason}" for reason, count in reasons.most_common())
        sentence += f" Of those, {reasons.total():,} are uncovered, and were not judged: {listed}."
    # JSON has no infinity, so there an exempt row keeps the margin that was served.
    filed = columns | {"margin": np.where(columns["margin"] >= EXEMPT, np.inf, columns["margin"])}
    if out is not None:
        write_table(out, filed, header("scores"))
        click.echo(json.dumps(counts) if as_json else f"{sentence} Wrote {out}.")
    elif as_json:
        click.echo(json.dumps(counts | {name: c.tolist() for name, c in columns.items()}))
    else:
        click.echo(to_csv(filed), nl=False)
        click.echo(sentence, err=True)
