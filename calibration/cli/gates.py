"""The flags of a command's gates, and its exit code."""

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import click

from calibration.cli.options import option
from calibration.cli.values import number
from calibration.config import Group
from calibration.report.gates import SEGMENT_GAP, gate_text
from guard.bundle.gates import Gate, gate_flag
from guard.cli.commands import FAILED

SEGMENT_GATE = {
    SEGMENT_GAP: "the flagged shares of two segments of --segments differ by more than LIMIT"
}

_Command = Callable[..., None]


def gate_options(failures: Mapping[str, str]) -> Callable[[_Command], _Command]:
    """Add a flag for each gate. `failures` maps a gate's name to a clause on when it fails."""

    def decorate(command: _Command) -> _Command:
        for name, failure in reversed(list(failures.items())):
            command = option(
                gate_flag(name),
                group=Group.GATES,
                type=number,
                metavar="LIMIT",
                help=f"Exit with {FAILED} if {failure}.",
            )(command)
        return command

    return decorate


def take_limits(names: Iterable[str], options: dict[str, Any]) -> dict[str, float]:
    """Take every gate out of `options`, and return the limits that were given."""
    return {name: limit for name in names if (limit := options.pop(name)) is not None}


def exit_if_failed(gates: Iterable[Gate]) -> None:
    if failed := [gate for gate in gates if not gate.passed]:
        click.echo("\n".join(f"guard: gate {gate_text(gate)}" for gate in failed), err=True)
        sys.exit(FAILED)
