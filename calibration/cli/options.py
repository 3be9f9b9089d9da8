"""Options that several commands share."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from calibration.cli import values
from calibration.data.reading import split_names
from guard.backends.devices import DEVICES

_Command = TypeVar("_Command", bound=Callable[..., Any])

PATH = click.Path(path_type=Path, readable=False)
EFFORTS = click.Choice(["fast", "standard", "thorough"])


EPS_HELP = "A row is brittle if a change this large, in data units, flips it. Such as 2/255."

eps_option = click.option("--eps", type=values.number, required=True, help=EPS_HELP)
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


def reading_options(command: _Command) -> _Command:
    """Those of every command that takes DATA."""
    decorators = [
        click.option("--label-column", metavar="NAME", help="A table's labels."),
        click.option("--id-column", metavar="NAME", help="A table's ids, for the output."),
        _names_option("--columns", "A table's features, in the model's order.  [default: all]"),
        _names_option("--drop-columns", "A table's columns that are no features."),
        click.option(
            "--decimal",
            type=click.Choice([".", ","]),
            help="A table's decimal mark.  [default: the one that its cells show]",
        ),
        click.option(
            "--resize",
            type=values.size,
            metavar="N|HxW",
            help="Resize image files. One number is the shorter side.",
        ),
        click.option("--crop", type=values.size, metavar="N|HxW", help="Then keep their centre."),
        click.option("--since", metavar="7d|DATE", help="Read a capture from that UTC day on."),
    ]
    return _with_all(decorators, command)


def measuring_options(command: _Command) -> _Command:
    """The arguments and options of every command that attacks."""
    decorators = [
        click.argument("model", type=PATH, is_eager=True, callback=_take_defaults),
        click.argument("data", type=PATH),
        click.option(
            "--like",
            type=PATH,
            metavar="BUNDLE",
            is_eager=True,
            callback=_take_defaults,
            help="Take this bundle's settings, unless a flag says otherwise.",
        ),
        click.option("--norm", type=click.Choice(["linf", "l2", "l1"]), default="linf"),
        click.option(
            "--mean",
            type=values.numbers,
            metavar="M[,M...]",
            help="The model receives (data - mean) / std. One value, or one for each channel.  "
            "[default: 0]",
        ),
        click.option(
            "--std", type=values.numbers, metavar="S[,S...]", help="See --mean.  [default: 1]"
        ),
        click.option(
            "--bounds",
            type=values.bounds,
            default="auto",
            metavar="LO,HI|none",
            help="The range of valid data. auto is 0,1 for uint8 images, and otherwise none.",
        ),
        click.option(
            "--scale",
            type=values.scale,
            metavar="std|range|[NAME=]S,...",
            help="Each feature's unit for eps and margins.  [default: 1]",
        ),
        click.option(
            "--feature-bounds",
            type=values.feature_bounds,
            metavar="[NAME=]LO:HI,...",
            help="Each feature's valid range. A side may be left open.",
        ),
        _names_option("--freeze", "Features that cannot change."),
        _names_option("--integer", "Features that move by whole numbers, or auto to find them."),
        _costs_option("--categorical", "Features that may become any of their categories."),
        _costs_option("--may-be-missing", "Features whose value may vanish, or appear."),
        click.option(
            "--cutoff",
            type=values.numbers,
            metavar="P[,P...]",
            help="Guard these cut-offs on the probability of class 1.  [default: the top class]",
        ),
        click.option(
            "--multi-label", is_flag=True, help="Each output is a label, cut at 0.5 or --cutoff."
        ),
        _names_option("--flips", "Only these changes of the decision count.", "FROM:TO,..."),
        click.option(
            "--class-names", metavar="NAME,...|FILE", help="A name for each class, in their order."
        ),
        click.option("--input", metavar="NAME", help="The input to measure, among several."),
        click.option(
            "--hold",
            type=values.named_numbers,
            metavar="NAME=VALUE,...",
            help="The values of the other inputs.  [default: 0]",
        ),
        click.option("--output", metavar="NAME", help="The class scores, among several outputs."),
        click.option(
            "--trust-model", is_flag=True, help="Load a .pt2 file, which can run any code."
        ),
        reading_options,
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
    return _with_all(decorators, command)


def typed(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those that the user gave. A workflow has the same defaults, or takes a bundle's."""
    source = click.get_current_context().get_parameter_source
    return {n: value for n, value in options.items() if source(n) is ParameterSource.COMMANDLINE}


def _take_defaults(context: click.Context, option: click.Parameter, path: Path | None) -> Any:
    """From the bundle of --like, or else of MODEL. `load_problem` takes the rest from it."""
    from calibration.inputs.precedent import Precedent

    is_like = option.name == "like"
    precedent = Precedent.find(path, path if is_like else None)
    if precedent is not None and (is_like or context.default_map is None):
        context.default_map = {name: str(value) for name, value in precedent.attack.items()}
    return path


def _costs_option(flag: str, description: str) -> Callable[[_Command], _Command]:
    return click.option(
        flag,
        multiple=True,
        callback=lambda _, __, given: values.costs(given),
        metavar="NAME[=COST],...",
        help=f"{description} COST is that change's size, 1 by default.",
    )


def _names_option(
    flag: str, description: str, metavar: str = "NAME,..."
) -> Callable[[_Command], _Command]:
    return click.option(
        flag,
        multiple=True,
        callback=lambda _, __, given: [name for text in given for name in split_names(text)],
        metavar=metavar,
        help=description,
    )


def _with_all(decorators: list[Callable[[Any], Any]], command: _Command) -> _Command:
    for decorator in reversed(decorators):
        command = decorator(command)
    return command
