"""The `guard` command. It loads only the subcommand that is asked for, by name."""

import importlib
import logging
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import NoReturn

import click

from guard.cli.commands import BAD_INPUT, COMMANDS, DONE, HEADINGS, INTERRUPTED
from guard.errors import GuardError, one_line
from guard.process import importing, take_over
from guard.version import __version__


class _ByName(Mapping[str, click.Command]):
    """The commands, each of which is imported when it is looked up."""

    def __getitem__(self, name: str) -> click.Command:
        with importing():
            module = importlib.import_module(COMMANDS[name].module)
        command: click.Command = getattr(module, name.replace("-", "_"))
        return command

    def __iter__(self) -> Iterator[str]:
        return iter(COMMANDS)

    def __len__(self) -> int:
        return len(COMMANDS)


class _Guard(click.Group):
    """The top command. Click's own list of commands would import each one for its summary."""

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, COMMANDS))
        for heading, listed in HEADINGS.items():
            with formatter.section(heading):
                formatter.write_dl(
                    [(name.ljust(width), each.summary) for name, each in listed.items()]
                )


@click.group(
    cls=_Guard, context_settings={"help_option_names": ["-h", "--help"], "show_default": True}
)
@click.version_option(__version__, prog_name="margin-guard")
def guard() -> None:
    """Flag a classifier's brittle predictions, which a small change of the input would flip.

    Start with `guard demo`. `guard COMMAND --help` shows a command's examples and flags. Results go
    to standard output, and progress and warnings to standard error.
    """


guard.commands = _ByName()  # type: ignore[assignment]  # Nothing adds to it.


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run a command and exit. An error of the user's becomes one line on standard error.

    Without `arguments` it reads the command line, and treats the process as its own.
    """
    if arguments is None:
        take_over()
        # Loading the server takes a moment, in which a request to reload must not kill it.
        if sys.argv[1:2] == ["serve"] and sys.platform != "win32":
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
    logging.basicConfig(format="guard: %(levelname)s: %(message)s")
    try:
        guard.main(arguments, prog_name="guard", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(BAD_INPUT)
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "guard"
        _refuse(f"{error.format_message().rstrip('.')}; see `{command} --help`")
    except GuardError as error:
        _refuse(str(error))
    except OSError as error:
        _refuse(f"{error}; check the path and its permissions")
    except click.Abort:
        sys.exit(INTERRUPTED)
    sys.exit(DONE)


def _refuse(message: str) -> NoReturn:
    click.echo(f"guard: error: {one_line(message)}", err=True)
    sys.exit(BAD_INPUT)
