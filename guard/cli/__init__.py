"""The `guard` command. It loads only the subcommand that is asked for, by name."""

import importlib
import logging
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import NoReturn

import click

from guard.errors import GuardError, one_line
from guard.version import __version__

_BAD_INPUT = 2
_INTERRUPTED = 130
# Each is the function of that name, with _ for -, in its module.
_COMMANDS = {
    "audit": "calibration.cli.audit",
    "calibrate": "calibration.cli.calibrate",
    "compare": "calibration.cli.compare",
    "demo": "calibration.cli.demo",
    "margins": "calibration.cli.margins",
    "predict": "calibration.cli.scoring",
    "review": "calibration.cli.review",
    "robust-accuracy": "calibration.cli.robust_accuracy",
    "score": "calibration.cli.scoring",
    "serve": "guard.cli.serve",
    "tolerances": "calibration.cli.tolerances",
    "verify": "calibration.cli.verify",
}


class _ByName(Mapping[str, click.Command]):
    def __getitem__(self, name: str) -> click.Command:
        module = importlib.import_module(_COMMANDS[name])
        command: click.Command = getattr(module, name.replace("-", "_"))
        return command

    def __iter__(self) -> Iterator[str]:
        return iter(_COMMANDS)

    def __len__(self) -> int:
        return len(_COMMANDS)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(__version__, prog_name="margin-guard")
def guard() -> None:
    """Flag a classifier's brittle predictions. Start with `guard demo`."""


guard.commands = _ByName()  # type: ignore[assignment]  # Nothing adds to it.


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    # Loading the server takes a moment, in which a request to reload must not kill it.
    if arguments is None and sys.argv[1:2] == ["serve"] and sys.platform != "win32":
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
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
