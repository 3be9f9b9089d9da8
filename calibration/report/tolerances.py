"""A table's tolerances at one eps, in sentences that a validator can sign."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from guard.bundle.columns import Column, Tolerance
from guard.bundle.preprocessing import Preprocessing
from guard.bundle.relations import OneHot, Relations

_MAX_NAMED = 40
_FIXED = "cannot change"
_ROUNDING = 1 + 1e-6  # A tolerance of 10 at an eps of 0.1 is a whole step.


def on_columns(preprocessing: Preprocessing, eps: float) -> list[str]:
    """One sentence for all the columns that may change alike. The fixed ones come last."""
    (count,) = preprocessing.row_shape
    relations = preprocessing.relations or Relations()
    groups = {name: group for group in relations.one_hot for name in group.columns}
    names: dict[str, list[str]] = {}
    for place in range(count):
        name = preprocessing.feature_name(place)
        if (group := groups.get(name)) is not None:
            if name == group.columns[0]:
                names.setdefault(_of_group(group, eps), []).append(group.name)
        elif name not in relations.formulas:
            names.setdefault(_of_column(preprocessing, place, eps), []).append(name)
    ordered = sorted(names, key=lambda said: said.startswith(_FIXED))
    return [f"{listed(names[said])} {said}." for said in ordered]


def on_relations(relations: Relations) -> list[str]:
    sentences = []
    if (most := relations.max_changed) is not None:
        count = "1 column changes" if most == 1 else f"{most:,} columns change"
        sentences.append(f"At most {count} at once.")
    sentences += [f"{name} is {text}, and follows its parts." for name, text in relations.derived]
    sentences += [f"Every change keeps {text}." for text in relations.constraints]
    sentences += [
        f"{group.name} is one category, in the columns {listed(group.columns)}"
        + (", or in none of them." if group.may_be_empty else ".")
        for group in relations.one_hot
    ]
    return sentences


def listed(items: Iterable[str]) -> str:
    items = list(items)
    if (more := len(items) - _MAX_NAMED) > 0:
        return f"{', '.join(items[:_MAX_NAMED])} and {more:,} more, which manifest.json lists,"
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def amounts(tolerance: Tolerance, eps: float = 1, step: float = 0) -> str:
    """Such as "rise by 2" or "be off by 5% of its value". Nothing, if that is less than a step."""

    def side(amount: float, share: float) -> str:
        amount *= eps
        amount = step * math.floor(amount / step * _ROUNDING) if step else amount
        if not share:
            return number(amount) if amount else ""
        floor = f" (or by {number(amount)}, if that is more)" if amount else ""
        return f"{number(100 * share * eps)}% of its value{floor}"

    down = side(tolerance.down, tolerance.down_share)
    up = side(tolerance.up, tolerance.up_share)
    if down == up:
        return up and f"be off by {up}"
    if down and up:
        return f"rise by {up} or fall by {down}"
    return f"only rise, by {up}" if up else f"only fall, by {down}"


def number(value: float) -> str:
    digits = 15 if float(value).is_integer() else 6
    return np.format_float_positional(value, digits, unique=False, fractional=False, trim="-")


def _of_column(preprocessing: Preprocessing, place: int, eps: float) -> str:
    column = preprocessing.table[place] if preprocessing.table else Column()
    scale = preprocessing.scale[place] if preprocessing.scale else 1.0
    step = column.step or float(column.integer)
    changes = []
    if scale and (by := amounts(column.tolerance or Tolerance(scale, scale), eps, step)):
        steps = f"in steps of {number(step)}" if column.step else "in whole steps" * bool(step)
        limits = _limits(preprocessing, place)
        changes.append(", ".join(filter(None, [f"may {by}", steps, limits and f"and {limits}"])))
    if _counts(column.category_cost, eps):
        spelt = number if column.texts is None else column.text
        changes.append(_of_moves([(spelt(a), spelt(b)) for a, b in column.moves or ()]))
    if _counts(column.missing_cost, eps):
        changes.append("may vanish or appear")
    could = scale or column.category_cost or column.missing_cost
    return "; and ".join(changes) or _FIXED + " at this eps" * bool(could)


def _limits(preprocessing: Preprocessing, place: int) -> str:
    low, high = (
        preprocessing.feature_bounds[place] if preprocessing.feature_bounds else (None, None)
    )
    sides = [f"{way} {number(n)}" for way, n in (("below", low), ("above", high)) if n is not None]
    return f"never {' or '.join(sides)}" if sides else ""


def _of_group(group: OneHot, eps: float) -> str:
    if not _counts(group.cost, eps):
        return _FIXED + " at this eps" * (group.cost is not None)
    labels = group.labels
    return _of_moves([(labels[start], labels[end]) for start, end in group.moves or ()])


def _of_moves(moves: Sequence[tuple[str, str]]) -> str:
    if not moves:
        return "may become any other category"
    allowed, said = set(moves), {}
    for start, end in moves:
        if (end, start) not in said:
            both = (end, start) in allowed
            said[start, end] = f"between {start} and {end}" if both else f"from {start} to {end}"
    more = len(said) - _MAX_NAMED
    rest = [f"in {more:,} more ways, which manifest.json lists"] * (more > 0)
    return f"may change only {', or '.join([*list(said.values())[:_MAX_NAMED], *rest])}"


def _counts(cost: float | None, eps: float) -> bool:
    return cost is not None and cost <= eps * _ROUNDING
