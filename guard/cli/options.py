"""Value types and options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from guard.backends.devices import DEVICES
from guard.errors import quote
from guard.parsing import parse_number

_Command = TypeVar("_Command", bound=Callable[..., Any])

PATH = click.Path(path_type=Path, readable=False)
EFFORTS = click.Choice(["fast", "standard", "thorough"])


def number(text: str) -> float:
    if (value := parse_number(text)) is None:
        raise click.BadParameter(f"{quote(text)} is not a number such as 0.03 or 8/255")
    return value


def numbers(text: str) -> tuple[float, ...]:
    return tuple(number(part) for part in text.split(","))


def bounds(text: str) -> tuple[float, ...] | str | None:
    word = text.lower()
    return None if word == "none" else word if word == "auto" else numbers(text)


eps_option = click.option(
    "--eps",
    type=number,
    required=True,
    help="A row is brittle if a change this large, in data units, flips it. Such as 2/255.",
)
limit_option = click.option(
    "--limit", type=click.IntRange(min=1), metavar="N", help="Use the first N rows."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")


def out_option(
    metavar: str, description: str, *, required: bool = True
) -> Callable[[_Command], _Command]:
    return click.option(
        "-o", "--out", type=PATH, required=required, metavar=metavar, help=description
    )


def place_options(command: _Command) -> _Command:
    device = click.option(
        "--device", type=click.Choice(DEVICES), default="cpu", help="Where gradients are computed."
    )
    ray = click.option(
        "--ray", metavar="local|ADDRESS", help="Start Ray on this machine, or join a cluster."
    )
    return device(ray(command))


def measuring_options(command: _Command) -> _Command:
    """The arguments and options of every command that attacks."""
    decorators = [
        click.argument("model", type=PATH),
        click.argument("data", type=PATH),
        click.option("--norm", type=click.Choice(["linf", "l2", "l1"]), default="linf"),
        click.option(
            "--mean",
            type=numbers,
            metavar="M[,M...]",
            help="The model receives (data - mean) / std. One value, or one for each channel.  "
            "[default: 0]",
        ),
        click.option("--std", type=numbers, metavar="S[,S...]", help="See --mean.  [default: 1]"),
        click.option(
            "--bounds",
            type=bounds,
            default="auto",
            metavar="LO,HI|none",
            help="The range of valid data. auto is 0,1 for uint8 images, and otherwise none.",
        ),
        click.option(
            "--effort",
            type=EFFORTS,
            default="standard",
            help="How hard the attack searches.",
        ),
        limit_option,
        click.option("--seed", type=click.IntRange(min=0), default=0, metavar="N"),
        place_options,
        json_option,
    ]
    for decorator in reversed(decorators):
        command = decorator(command)
    return command
