"""The arguments and flags that commands share, and a flag for each setting of the config."""

from collections.abc import Callable, Mapping
from functools import partial
from inspect import get_annotations
from pathlib import Path
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from calibration import config
from calibration.cli import values
from calibration.data.reading import Size
from calibration.data.units import BoundsChoice, Numbers
from guard.cli.commands import Argument, Option

_Command = TypeVar("_Command", bound=Callable[..., Any])

PATH = click.Path(path_type=Path, readable=False)

# For each type of setting: how its flag is parsed, and its usual metavar. Any other is plain text.
_SYNTAX: dict[frozenset[Any], tuple[Any, str | None]] = {
    config.types_in(annotation): (parse, metavar)
    for annotation, parse, metavar in (
        (int, int, "N"),
        (float, values.number, "NUMBER"),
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

argument = partial(click.argument, cls=Argument, type=PATH)
option = partial(click.option, cls=Option)

model_argument = argument(
    "model",
    meaning="The classifier. It is an ONNX or .pt2 file, XGBoost's or LightGBM's own file, a "
    ".skops, .pkl or .joblib file, an MLflow folder, hf:ORG/NAME or a folder that "
    "save_pretrained wrote, or package.module:factory for a torch module. It may also be "
    "a bundle, which gives its settings too.",
)
data_argument = argument(
    "data",
    meaning="The rows. They are a folder of images, an .npy file, an .npz file with the rows as x "
    "and optional labels as y, a CSV, TSV or Parquet table, or the folder that a server's "
    "--capture or --review-inputs wrote.",
)
json_option = option(
    "--json",
    "as_json",
    group=config.Group.COMMON,
    is_flag=True,
    help="Print the result as JSON, for programs.",
)


def out_option(
    metavar: str, description: str, *, required: bool = True
) -> Callable[[_Command], _Command]:
    return option(
        "-o",
        "--out",
        group=config.Group.COMMON,
        type=PATH,
        required=required,
        metavar=metavar,
        help=description,
    )


def check_settings(kind: type[config.Settings], model: Path, typed: Mapping[str, Any]) -> None:
    """Refuse bad flags before the slow imports, unless a bundle may supply what they lack."""
    if "like" not in typed and not model.is_dir():
        kind.of(typed)


def setting_options(kind: type[config.Settings]) -> Callable[[_Command], _Command]:
    """A flag for each setting. The command receives only those that the user typed."""

    def decorate(command: _Command) -> _Command:
        # Each heading lists --eps, then the command's own settings, then the shared ones.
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

    shared: dict[str, Any] = {
        "group": setting.group,
        "callback": keep,
        "expose_value": False,
        "show_default": False,
    }
    if setting.types == {bool}:
        opposite = f"/--no-{setting.flag[2:]}" if setting.default is None else ""
        return option(setting.flag + opposite, is_flag=True, help=setting.help, **shared)
    default = "" if setting.default in (None, ()) else f"  [default: {setting.default}]"
    return option(
        setting.flag,
        type=click.Choice(list(setting.choices)) if setting.choices else str if repeats else parse,
        multiple=repeats,
        metavar=setting.metavar or metavar,
        help=setting.help + default,
        **shared,
    )
