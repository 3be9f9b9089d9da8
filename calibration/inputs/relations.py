"""Renaming the columns in formulas and one-hot groups, and checking those against the data."""

import keyword
import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from calibration.inputs.survey import Survey
from guard.bundle.preprocessing import Preprocessing
from guard.bundle.relations import Relations
from guard.errors import GuardError, quote
from guard.verification.tolerances import Tolerances

_NAME = re.compile(r"`([^`]+)`|(?<![\w.])[^\W\d]\w*+(?!\s*\()")
_MOST_DECIMALS = 8
_BROKEN = {
    "constraints": ("does not keep it", "loosen the constraint"),
    "derived": (
        "has another value there than the formula gives",
        "write the formula that made the column, which is missing wherever one of its parts is",
    ),
    "one_hot": (
        "has no single 1 among the group's columns, with 0 in the others",
        "list the right columns under [one_hot]",
    ),
}


def in_formula(name: str) -> str:
    """A column's name as a formula spells it: between backticks, unless it is an identifier."""
    return name if name.isidentifier() and not keyword.iskeyword(name) else f"`{name}`"


def with_names(formula: str, names: Mapping[str, str]) -> str:
    """The text of a formula, with each column that `names` has under its new name."""

    def new(match: re.Match[str]) -> str:
        old = match[1] or match[0]
        is_kept = names.get(old, old) == old or keyword.iskeyword(match[0])
        return match[0] if is_kept else in_formula(names[old])

    return _NAME.sub(new, formula)


def renamed(relations: Relations, names: Mapping[str, str]) -> Relations:
    """`relations`, with each column under the new name that `names` gives it."""
    return replace(
        relations,
        constraints=tuple(with_names(text, names) for text in relations.constraints),
        derived=tuple((names[name], with_names(text, names)) for name, text in relations.derived),
        one_hot=tuple(
            replace(group, columns=tuple(names[name] for name in group.columns))
            for group in relations.one_hot
        ),
    )


def first_breaks(preprocessing: Preprocessing, survey: Survey) -> dict[tuple[str, str], int]:
    """The first row that breaks each relation, by its kind and its name."""
    dtype = np.dtype(np.float32) if preprocessing.origin is None else np.dtype(np.float64)
    tolerances = Tolerances(preprocessing, dtype)
    found: dict[tuple[str, str], int] = {}
    start = 0
    for chunk in survey.dataset.chunks():
        for relation, rows in tolerances.broken(
            tolerances.rows(preprocessing.prepare(chunk))
        ).items():
            if rows.any():
                found.setdefault(relation, start + int(rows.argmax()))
        start += len(chunk)
    return found


def with_checked_relations(
    preprocessing: Preprocessing, survey: Survey, file: str | None
) -> Preprocessing:
    """Refuse relations that a row breaks.

    If the data holds a derived column of the tolerances `file` rounded, to 8 decimals or fewer,
    that rounding is added to its formula in the result.
    """
    if (relations := preprocessing.relations) is None:
        return preprocessing
    broken, derived = first_breaks(preprocessing, survey), dict(relations.derived)
    for decimals in range(_MOST_DECIMALS + 1) if file else ():
        tried = {n: f"round({derived[n]}, {decimals})" for kind, n in broken if kind == "derived"}
        if not tried:
            break
        rounded = Relations(derived=tuple(tried.items()))
        still = first_breaks(replace(preprocessing, relations=rounded), survey)
        for name in (name for name in tried if ("derived", name) not in still):
            derived[name] = tried[name]
            del broken["derived", name]
    for (kind, name), row in broken.items():
        cause, remedy = _BROKEN[kind]
        source = file or "the threat model that is inherited"
        raise GuardError(
            f"{source} has {quote(name)} under {kind}, and {survey.row_name(row)} "
            f"{cause}; repair or remove that row, or {remedy}{'' if file else ' in --tolerances'}"
        )
    return replace(preprocessing, relations=replace(relations, derived=tuple(derived.items())))
