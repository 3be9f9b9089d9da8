"""A threat model in plain words."""

from collections.abc import Sequence

from calibration.report.tolerances import listed, number, on_columns, on_relations
from calibration.report.units import eps_text
from guard.bundle.manifest import Manifest
from guard.bundle.preprocessing import Preprocessing
from guard.bundle.relations import Relations

_NORMS = {
    "linf": "Each value may change by up to {} (Linf)",
    "l2": "The changes may have a Euclidean length of up to {} (L2)",
    "l1": "The changes may add up to {} (L1)",
}
_BY_COLUMN = "Each column has its own tolerance"


def threat_in_words(manifest: Manifest, eps: float) -> list[str]:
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
    gaps = {n: c.missing_cost for n, c in table.items() if c.missing_cost is not None}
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
        "May vanish or appear": [f"{name(n)} (cost {c:g})" for n, c in gaps.items()],
    }


def _range(low: float | None, high: float | None) -> str:
    if low is None or high is None:
        return f"up to {high:g}" if low is None else f"from {low:g}"
    return f"{low:g} to {high:g}"
