"""Click options: one for each setting of `calibration.config`, and those for a command's files."""

from collections.abc import Callable, Mapping
from inspect import get_annotations
from pathlib import Path
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from calibration import config
from calibration.cli import values
from calibration.data.reading import Size
from calibration.data.units import BoundsChoice, Numbers

_Command = TypeVar("_Command", bound=Callable[..., Any])

PATH = click.Path(path_type=Path, readable=False)

# For each type of setting: how its flag is parsed, and its usual metavar. Any other is plain text.
_SYNTAX: dict[frozenset[Any], tuple[Any, str | None]] = {
    config.types_in(annotation): (parse, metavar)
    for annotation, parse, metavar in (
        (int, int, "N"),
        (float, values.number, None),
        (config.FilePath, PATH, None),
        (config.TolerancesChoice, PATH, None),
        (Numbers, values.numbers, None),
        (Size, values.size, "N|HxW"),
        (BoundsChoice, values.bounds, "LO,HI|none"),
        (config.ScaleChoice, values.scale, "std|range|[NAME=]S,..."),
        (config.FeatureBounds, values.feature_bounds, "[NAME=]LO:HI,..."),
        (Mapping[str, float], values.named_numbers, "NAME=VALUE,..."),
        (config.Names, values.names, "NAME,..."),
        (config.Flips, values.names, "FROM:TO,..."),
        (config.Costs, values.costs, "NAME[=COST],..."),
    )
}
_REPEATABLE = (values.names, values.costs)  # They parse all of a flag's occurrences at once.

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")


def out_option(
    metavar: str, description: str, *, required: bool = True
) -> Callable[[_Command], _Command]:
    return click.option(
        "-o", "--out", type=PATH, required=required, metavar=metavar, help=description
    )


def setting_options(kind: type[config.Settings]) -> Callable[[_Command], _Command]:
    """A flag for each setting. The command receives only those that the user typed."""

    def decorate(command: _Command) -> _Command:
        # The help lists --eps, then the command's own settings, then the shared ones.
        declared = kind.declared()
        names = ["eps", *(name for group in kind.__mro__ for name in get_annotations(group))]
        for name in reversed(dict.fromkeys(filter(declared.get, names))):
            command = _option(declared[name])(command)
        return command

    return decorate


def _option(setting: config.Setting) -> Callable[[_Command], _Command]:
    parse, metavar = _SYNTAX.get(setting.types, (str, None))
    repeats = parse in _REPEATABLE

    def keep(context: click.Context, _: click.Parameter, value: Any) -> None:
        if context.get_parameter_source(setting.name) is ParameterSource.COMMANDLINE:
            context.params[setting.name] = parse(value) if repeats else value

    shared: dict[str, Any] = {"callback": keep, "expose_value": False, "show_default": False}
    if setting.types == {bool}:
        opposite = f"/--no-{setting.flag[2:]}" if setting.default is None else ""
        return click.option(setting.flag + opposite, is_flag=True, help=setting.help, **shared)
    default = "" if setting.default in (None, ()) else f"  [default: {setting.default}]"
    return click.option(
        setting.flag,
        type=click.Choice(list(setting.choices)) if setting.choices else str if repeats else parse,
        multiple=repeats,
        metavar=setting.metavar or metavar,
        help=setting.help + default,
        **shared,
    )
