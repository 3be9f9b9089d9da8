"""A threat model in plain words, with a table's tolerances in sentences that one can sign off."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from calibration.report.units import eps_text
from guard.bundle.columns import Column, Tolerance
from guard.bundle.manifest import Manifest
from guard.bundle.preprocessing import Preprocessing
from guard.bundle.relations import OneHot, Relations

_NORMS = {
    "linf": "Each value may change by up to {} (Linf)",
    "l2": "The changes may have a Euclidean length of up to {} (L2)",
    "l1": "The changes may add up to {} (L1)",
}
_BY_COLUMN = "Each column has its own tolerance"
_MAX_NAMED = 40
_FIXED = "cannot change"
_ROUNDING = 1 + 1e-6  # A tolerance of 10 at an eps of 0.1 is a whole step.


def threat_in_words(manifest: Manifest, eps: float) -> list[str]:
    """A bundle's threat model at `eps`, as sentences. The first gives the norm and the size."""
    preprocessing, shown = manifest.preprocessing, eps_text(eps)
    is_scaled = not set(preprocessing.scale or ()) <= {0, 1}
    is_described = preprocessing.scale or preprocessing.feature_bounds or preprocessing.table
    is_named = preprocessing.columns is not None and is_described
    if manifest.norm == "linf" and (is_named or preprocessing.has_rules):
        size = f"{_BY_COLUMN}, here at eps {shown} (Linf)"
        columns = on_columns(preprocessing, eps)
    else:
        size = (
            _NORMS[manifest.norm].format(shown) + ", in units of each feature's scale" * is_scaled
        )
        columns = _titled(_features(preprocessing, is_scaled))
    if preprocessing.bounds is not None:
        size += ", within [{:g}, {:g}]".format(*preprocessing.bounds)
    inputs = manifest.model.input_map.held
    held = [f"{each.name} {each.value:g}" for each in inputs if each.value is not None]
    relations = on_relations(preprocessing.relations or Relations())
    return [f"{size}.", *columns, *relations, *_titled({"Held inputs": held})]


def is_by_column(sentences: Sequence[str]) -> bool:
    """Whether the sentences of `threat_in_words` give each column's own tolerance."""
    return sentences[0].startswith(_BY_COLUMN)


def _titled(lists: dict[str, list[str]]) -> list[str]:
    return [f"{title}: {listed(each).rstrip(',')}." for title, each in lists.items() if each]


def _features(preprocessing: Preprocessing, is_scaled: bool) -> dict[str, list[str]]:
    name = preprocessing.feature_name
    table = dict(enumerate(preprocessing.table or ()))
    scales = dict(enumerate(preprocessing.scale or ()))
    categories = {n: c.category_cost for n, c in table.items() if c.category_cost is not None}
    missing = {n: c.missing_cost for n, c in table.items() if c.missing_cost is not None}
    return {
        "Scales": [f"{name(n)} {number(s)}" for n, s in scales.items() if s and is_scaled],
        "Bounds": [
            f"{name(n)} {_range(*sides)}"
            for n, sides in enumerate(preprocessing.feature_bounds or ())
            if sides != (None, None)
        ],
        "Frozen": [name(n) for n, s in scales.items() if not s and n not in categories],
        "Whole numbers": [name(n) for n, c in table.items() if c.integer and scales.get(n, 1)],
        "May become any category": [f"{name(n)} (cost {c:g})" for n, c in categories.items()],
        "May vanish or appear": [f"{name(n)} (cost {c:g})" for n, c in missing.items()],
    }


def _range(low: float | None, high: float | None) -> str:
    if low is None or high is None:
        return f"up to {high:g}" if low is None else f"from {low:g}"
    return f"{low:g} to {high:g}"


def on_columns(preprocessing: Preprocessing, eps: float) -> list[str]:
    """One sentence for each set of columns that may change alike. The fixed ones come last."""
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
    """Sentences on what binds columns together: formulas, constraints, groups and `max_changed`."""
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
    """The items as a list in words, such as "a, b and c". A long list is cut short."""
    items = list(items)
    if (more := len(items) - _MAX_NAMED) > 0:
        return f"{', '.join(items[:_MAX_NAMED])} and {more:,} more, which manifest.json lists,"
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def amounts(tolerance: Tolerance, eps: float = 1, step: float = 0) -> str:
    """A tolerance at `eps` as a phrase, such as "only rise, by 2". It is empty below one `step`."""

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
    """A number without an exponent: in full if it is whole, and otherwise to six digits."""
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
    if _is_within_eps(column.category_cost, eps):
        spelt = number if column.vocabulary is None else column.text
        changes.append(_of_moves([(spelt(a), spelt(b)) for a, b in column.moves or ()]))
    if _is_within_eps(column.missing_cost, eps):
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
    if not _is_within_eps(group.cost, eps):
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


def _is_within_eps(cost: float | None, eps: float) -> bool:
    """Whether a discrete change is allowed, and its cost is at most `eps`."""
    return cost is not None and cost <= eps * _ROUNDING
