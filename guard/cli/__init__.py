"""The `guard` command. Commands import `calibration` only when they run: serving needs no torch."""

import logging
import sys
from collections.abc import Sequence
from typing import NoReturn

import click

from calibration.cli.audit import audit
from calibration.cli.calibrate import calibrate
from calibration.cli.demo import demo
from calibration.cli.margins import margins
from calibration.cli.robust_accuracy import robust_accuracy
from calibration.cli.scoring import predict, score
from guard.cli.serve import serve
from guard.errors import GuardError, one_line
from guard.version import __version__

_BAD_INPUT = 2
_INTERRUPTED = 130


@click.group(
    commands=[demo, calibrate, margins, robust_accuracy, score, serve, predict, audit],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(__version__, prog_name="margin-guard")
def guard() -> None:
    """Flag a classifier's brittle predictions. Start with `guard demo`."""


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    logging.basicConfig(format="guard: %(levelname)s: %(message)s")
    try:
        guard.main(arguments, prog_name="guard", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(_BAD_INPUT)
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "guard"
        _refuse(f"{error.format_message().rstrip('.')}; see `{command} --help`")
    except GuardError as error:
        _refuse(str(error))
    except OSError as error:
        _refuse(f"{error}; check the path and its permissions")
    except click.Abort:
        sys.exit(_INTERRUPTED)
    sys.exit(0)


def _refuse(message: str) -> NoReturn:
    click.echo(f"guard: error: {one_line(message)}", err=True)
    sys.exit(_BAD_INPUT)
