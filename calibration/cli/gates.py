"""The flags of a command's gates, and its exit code."""

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import click

from calibration.cli.values import number
from calibration.report.gates import SEGMENT_GAP, gate_text
from guard.bundle.gates import Gate, gate_flag

SEGMENT_GATE = {SEGMENT_GAP: "the flagged shares of two segments differ by more"}
_GATE_FAILED = 1

_Command = Callable[..., None]


def gate_options(failures: Mapping[str, str]) -> Callable[[_Command], _Command]:
    """A flag for each gate. `failures` has its name, and the words for when it fails."""

    def decorate(command: _Command) -> _Command:
        for name, failure in reversed(list(failures.items())):
            flag = gate_flag(name)
            command = click.option(flag, type=number, help=f"Exit with 1 if {failure}.")(command)
        return command

    return decorate


def take_limits(names: Iterable[str], options: dict[str, Any]) -> dict[str, float]:
    """Take every gate out of `options`, and return the limits that were given."""
    return {name: limit for name in names if (limit := options.pop(name)) is not None}


def exit_if_failed(gates: Iterable[Gate]) -> None:
    if failed := [gate for gate in gates if not gate.passed]:
        click.echo("\n".join(f"guard: gate {gate_text(gate)}" for gate in failed), err=True)
        sys.exit(_GATE_FAILED)
