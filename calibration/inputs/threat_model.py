"""Building the stored threat model from a tolerances file, the flags or a bundle.

Each source becomes `ColumnOptions`, which `ModelColumns` compiles. The result is then checked
against the data.
"""

import numpy as np

from calibration.checks import Alarm
from calibration.config import ProblemSettings
from calibration.data.dataset import Dataset
from calibration.graph.importing import OnnxFile
from calibration.inputs.base_config import BaseConfig
from calibration.inputs.column_options import ColumnOptions
from calibration.inputs.columns import ModelColumns
from calibration.inputs.derived import undeclared
from calibration.inputs.relations import with_checked_relations
from calibration.inputs.survey import Survey
from calibration.inputs.tolerances import read_tolerances
from guard.bundle.columns import Column, Tolerance
from guard.bundle.preprocessing import Preprocessing
from guard.bundle.relations import Relations
from guard.errors import GuardError

_ROUNDING = 1 + 1e-6  # A tolerance of 10 at an eps of 0.1 is a whole step.


def with_threat_model(
    preprocessing: Preprocessing,
    dataset: Dataset,
    file: OnnxFile,
    settings: ProblemSettings,
    base: BaseConfig | None,
) -> tuple[Preprocessing, list[Alarm | None], list[str]]:
    """The preprocessing with what may change in each column, and any alarms and warnings."""
    if len(preprocessing.row_shape) != 1:
        _check_nothing_is_asked(preprocessing, dataset, settings, base)
        return preprocessing, [], []
    survey, eps = Survey(preprocessing, dataset), settings.known_eps
    columns = ModelColumns(survey, file)
    if settings.tolerances is not None:
        options = read_tolerances(settings.tolerances, survey, columns.codes, eps)
    else:
        options = _before_flags(survey, base)
        options = options.with_flags(settings, survey, getattr(settings, "eps", None))
    preprocessing = with_checked_relations(columns.compile(options, eps), survey, options.file)
    if preprocessing.has_rules and settings.norm != "linf":
        raise GuardError(
            f"--norm is {settings.norm}, and one-hot groups that change, percents, steps and "
            "formulas are measured only in linf; leave --norm out"
        )
    infers = survey.has_defaults and not options.is_inherited
    _check_something_moves(preprocessing, survey, options, eps if infers else None)
    alarms: list[Alarm | None] = [*columns.alarms]
    if infers:
        alarms.append(
            undeclared(survey, preprocessing, columns.codes, _moving(preprocessing, survey))
        )
    return preprocessing, alarms, [*options.warnings, *columns.warnings]


def _describes_features(old: Preprocessing) -> bool:
    table = old.table or ()
    kinds = (each.integer or each.category_cost or each.missing_cost for each in table)
    return bool(old.scale or old.feature_bounds or any(kinds))


def _check_nothing_is_asked(
    preprocessing: Preprocessing,
    dataset: Dataset,
    settings: ProblemSettings,
    base: BaseConfig | None,
) -> None:
    """Refuse options for single features, for a model whose rows are not flat."""
    flags = ["--tolerances"] * (settings.tolerances is not None) + settings.column_flags
    if base is not None and _describes_features(base.manifest.preprocessing):
        base.order(dataset)
        flags.append("--like")
    if flags:
        raise GuardError(
            f"{flags[0]} sets what single features may do, which needs a model with flat rows, and "
            f"this one takes {list(preprocessing.row_shape)}; leave it out"
        )


def _before_flags(survey: Survey, base: BaseConfig | None) -> ColumnOptions:
    """The options that the flags start from: a bundle's, a capture's, or else the defaults."""
    dataset, count = survey.dataset, len(survey.names)
    if base is not None:
        old = base.manifest.preprocessing
    elif dataset.capture is not None:
        old = dataset.capture.preprocessing
    else:
        return ColumnOptions.of_data(survey)
    if not _describes_features(old):
        return ColumnOptions.unstated(count)
    order = range(count) if base is None else base.order(dataset)
    return ColumnOptions.of_bundle(old, order, survey.names)


def _moving(preprocessing: Preprocessing, survey: Survey, eps: float | None = None) -> set[str]:
    """The columns that can change at `eps`, or if that is None, at any eps."""
    count, relations = len(survey.names), preprocessing.relations or Relations()
    limit = (eps or np.inf) * _ROUNDING

    def moves(place: int, column: Column, scale: float) -> bool:
        if any(cost and cost <= limit for cost in (column.category_cost, column.missing_cost)):
            return True
        step = column.step or column.integer
        if not (scale and step):
            return bool(scale)
        each, values = column.tolerance or Tolerance(scale, scale), survey.values[place]
        shares = max(each.down_share, each.up_share) * max(-values.low, values.high)
        return bool(max(each.down, each.up, shares) * limit >= step)

    table, scales = preprocessing.table or (Column(),) * count, preprocessing.scale or (1,) * count
    moving = {name for n, name in enumerate(survey.names) if moves(n, table[n], scales[n])}
    moving.update(*(g.columns for g in relations.one_hot if g.cost and g.cost <= limit))
    for name, formula in relations.formulas.items():
        moving.update([name] * (not moving.isdisjoint(formula.names)))
    return moving


def _check_something_moves(
    preprocessing: Preprocessing, survey: Survey, options: ColumnOptions, eps: float | None
) -> None:
    if _moving(preprocessing, survey, eps):
        return
    if _moving(preprocessing, survey):
        remedy = "larger tolerances" if options.file else "--scale std, or --integer none"
        raise GuardError(
            f"no column can change at eps {eps:g}: each is fixed, or moves by steps or at a cost "
            f"above that; give a larger --eps, or {remedy}"
        )
    if options.file:
        raise GuardError(f"{options.file} leaves no column that can change; give one a tolerance")
    raise GuardError(
        "there is no feature that can change: --scale and --freeze fix some, and texts, dummies "
        "and codes are categories; give positive scales, or name a category with --categorical"
    )
