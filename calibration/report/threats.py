"""A threat model in plain words."""

from collections.abc import Iterable

import numpy as np

from calibration.report.units import eps_text
from guard.bundle.manifest import Manifest
from guard.bundle.preprocessing import Preprocessing

_NORMS = {
    "linf": "Each value may change by up to {} (Linf)",
    "l2": "The changes may have a Euclidean length of up to {} (L2)",
    "l1": "The changes may add up to {} (L1)",
}
_MAX_NAMED = 40


def threat_in_words(manifest: Manifest) -> list[str]:
    preprocessing = manifest.preprocessing
    is_scaled = not set(preprocessing.scale or ()) <= {0, 1}
    size = _NORMS[manifest.norm].format(eps_text(manifest.eps))
    if is_scaled:
        size += ", in units of each feature's scale"
    if preprocessing.bounds is not None:
        size += ", within [{:g}, {:g}]".format(*preprocessing.bounds)
    held = manifest.model.input_map.held
    lists = {
        **_features(preprocessing, is_scaled),
        "Held inputs": [f"{each.name} {each.value:g}" for each in held if each.value is not None],
    }
    return [f"{size}.", *(f"{title}: {_listed(each)}." for title, each in lists.items() if each)]


def _features(preprocessing: Preprocessing, is_scaled: bool) -> dict[str, list[str]]:
    name = preprocessing.feature_name
    table = dict(enumerate(preprocessing.table or ()))
    scales = dict(enumerate(preprocessing.scale or ()))
    categories = {n: c.category_cost for n, c in table.items() if c.category_cost is not None}
    gaps = {n: c.missing_cost for n, c in table.items() if c.missing_cost is not None}
    return {
        "Scales": [f"{name(n)} {_number(s)}" for n, s in scales.items() if s and is_scaled],
        "Bounds": [
            f"{name(n)} {_range(*sides)}"
            for n, sides in enumerate(preprocessing.feature_bounds or ())
            if sides != (None, None)
        ],
        "Frozen": [name(n) for n, s in scales.items() if not s and n not in categories],
        "Whole numbers": [name(n) for n, c in table.items() if c.integer and scales.get(n, 1)],
        "May become any category": [f"{name(n)} (cost {c:g})" for n, c in categories.items()],
        "May vanish or appear": [f"{name(n)} (cost {c:g})" for n, c in gaps.items()],
    }


def _number(value: float) -> str:
    return np.format_float_positional(value, 4, unique=False, fractional=False, trim="-")


def _range(low: float | None, high: float | None) -> str:
    if low is None or high is None:
        return f"up to {high:g}" if low is None else f"from {low:g}"
    return f"{low:g} to {high:g}"


def _listed(items: Iterable[str]) -> str:
    items = list(items)
    more = len(items) - _MAX_NAMED
    rest = f", and {more:,} more, which manifest.json lists" if more > 0 else ""
    return ", ".join(items[:_MAX_NAMED]) + rest
