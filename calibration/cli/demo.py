"""`guard demo`: the whole job on a small model, with nothing to download."""

import http.client
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click
import numpy as np

from guard.backends.onnx_runtime import import_onnxruntime
from guard.cli.commands import Command
from guard.detection.verdicts import Verdicts
from guard.errors import GuardError, needs_extra
from guard.tensors import Array

if TYPE_CHECKING:
    from guard.client import Client

_EPS = 0.1
_SHOWN_ROWS = 3
_SHOWN_METRICS = (
    "guard_predictions_total",
    "guard_brittle_predictions_total",
    "guard_expected_brittle_ratio",
    'guard_requests_total{code="OK"',
)


@click.command(
    cls=Command,
    examples={
        "See the whole job on a small model.": ("guard demo"),
    },
)
def demo() -> None:
    """The command adversarially trains a small network on handwritten digits, calibrates it, and
    starts a server on free loopback ports. It sends clean and attacked digits, and prints their
    flags and the server's metrics. It downloads nothing and leaves nothing behind.
    """
    from guard.client import Client

    import_onnxruntime()
    with needs_extra("calibrate"):
        from calibration.workflows.calibrate import calibrate
        from calibration.workflows.digits import BOUNDS, nearest_examples, split_digits, train

    rng = np.random.default_rng(0)
    digits = split_digits(rng)
    with tempfile.TemporaryDirectory() as folder:
        model, bundle = Path(folder, "digits.onnx"), Path(folder, "digits")
        _heading(f"1. Adversarially training a classifier on {len(digits.train[0])} digits")
        train(*digits.train, _EPS, rng, model)

        _heading(f"2. Calibrating it on {len(digits.calibrate[0])} others")
        result = calibrate(
            model, digits.calibrate, eps=_EPS, bounds=BOUNDS, out=bundle, progress=True
        )
        click.echo(f"\n{result}")

        clean, _ = digits.live
        margin, examples = nearest_examples(model, clean)
        with _server(bundle) as addresses, Client(addresses["grpc"]) as client:
            _heading(f"3. Sending {len(clean)} unseen digits to the server on {addresses['grpc']}")
            _send_clean(client, clean, margin)
            _heading("4. Attacking the brittle ones")
            brittle = margin <= _EPS
            _send_attacked(client, clean[brittle], examples[brittle], margin[brittle])
            _heading(f"5. Scraping http://{addresses['metrics']}/metrics")
            for line in _scrape(addresses["metrics"]):
                if line.startswith(_SHOWN_METRICS):
                    click.echo(f"  {line}")
    click.echo("\nNext, your own model: guard calibrate --help")


def _send_clean(client: "Client", clean: Array, margin: Array) -> None:
    verdicts = client.predict(clean)
    click.echo("  class  brittle  risk  estimated margin  margin by attack")
    for flag in (True, False):
        for row in np.flatnonzero(verdicts.brittle == flag)[:_SHOWN_ROWS]:
            click.echo(
                f"  {verdicts.prediction[row]:5}  {flag!s:>7}  {verdicts.risk[row]:4.2f}"
                f"  {verdicts.margin[row]:16.3f}  {margin[row]:16.3f}"
            )
    click.echo()
    _count("Clean, and brittle by attack", verdicts, margin <= _EPS)
    _count("Clean, and not brittle", verdicts, margin > _EPS)


def _send_attacked(client: "Client", clean: Array, examples: Array, margin: Array) -> None:
    _count("Moved just across the boundary", client.predict(examples))
    pushed = np.clip(clean + (examples - clean) * (_EPS / margin)[:, None], 0, 1)
    _count("Pushed on to the full eps", client.predict(pushed))
    click.echo(
        "\nThe flag marks inputs near the boundary. An attacker who can push far past it may get\n"
        "through, so the promise covers natural inputs only."
    )


def _count(label: str, verdicts: Verdicts, rows: Array | slice = slice(None)) -> None:
    flags = verdicts.brittle[rows]
    click.echo(f"  {label + ':':32}{flags.sum():4} of {len(flags):3} flagged ({flags.mean():.0%})")


def _heading(text: str) -> None:
    click.secho(f"\n{text}", bold=True)


@contextmanager
def _server(bundle: Path) -> Iterator[dict[str, str]]:
    """`guard serve` in its own process, on free loopback ports."""
    ports = ["--port", "0", "--metrics-port", "0"]
    # -P keeps a folder named `guard` in the working folder from standing in for ours.
    command = [sys.executable, "-P", "-m", "guard", "serve", str(bundle), *ports, "--json"]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("GUARD_")}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:  # noqa: S603
        try:
            if process.stdout is None or not (line := process.stdout.readline()):
                raise GuardError("the server did not start; its own message above says why")
            yield json.loads(line)
        finally:
            process.terminate()


def _scrape(address: str) -> list[str]:
    with closing(http.client.HTTPConnection(address, timeout=10)) as connection:
        connection.request("GET", "/metrics")
        return connection.getresponse().read().decode().splitlines()
