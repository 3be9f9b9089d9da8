"""Assigning each row to a segment, by its value in one column.

Text, category codes and up to 20 distinct numbers get a segment for each value. Other numbers fall
into up to five bands of about equal size, and missing values into `(missing)`. A segment is too
small to report if it has under 30 rows, or if all are copies of one input. Such segments go into
`(pooled)`, as do the values past the 50 most common.

A segment's name may go into a bundle, so only a value that many rows share becomes one, and the
edges of bands are round numbers that give away no row's own digits. Rows are not people, though:
someone with 30 different rows makes a segment of their own.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import count, pairwise
from typing import Literal, TypeAlias

import numpy as np

from guard.tensors import Array

Kind: TypeAlias = Literal["value", "band", "missing", "pooled"]

LEAST_ROWS = 30  # Of a segment that is not pooled.
MOST_SEGMENTS = 50
MOST_NUMBERS = 20  # A column with more distinct numbers falls into bands.
_BANDS = 5
_NAME_LENGTH = 100
_MISSING, _POOLED = "(missing)", "(pooled)"


@dataclass(frozen=True)
class Group:
    """The rows of one segment."""

    kind: Kind
    rows: Array  # Their numbers.
    is_small: bool = False  # Too small to compare with others. Only the pooled segment can be.


@dataclass(frozen=True)
class Grouping:
    """The segments of one column. Every row is in exactly one of them."""

    groups: dict[str, Group]  # By the segment's name.
    edges: tuple[float, ...]  # Between bands, rising. Empty where there are none.


def group_rows(
    values: Array, first_copy: Array, *, is_category: bool = False, edges: Sequence[float] = ()
) -> Grouping:
    """Split the rows into segments by `values`, which are float64 or text.

    A missing value is NaN, or the empty text. Rows with one `first_copy` are the same input.
    Numbers that are a category's codes get no bands. Others take the `edges` of an earlier run, so
    that the names match, unless that leaves no two bands to compare.
    """
    is_text = values.dtype.kind != "f"
    present = np.flatnonzero(values != "" if is_text else ~np.isnan(values))
    known = values[present]
    edges = () if is_text or is_category else _edges_for(known, edges)
    distinct, codes = np.unique(np.digitize(known, edges) if edges else known, return_inverse=True)

    def name(code: int) -> str:
        if edges:
            return _band_names(edges)[int(distinct[code])]
        return _shortened(str(distinct[code])) if is_text else _number(distinct[code])

    def is_small(rows: Array) -> bool:
        return len(rows) < LEAST_ROWS or bool(np.all(first_copy[rows] == first_copy[rows[0]]))

    groups: dict[str, Group] = {}
    pooled = np.ones(len(values), bool)

    def add(wanted: str, kind: Kind, rows: Array) -> None:
        if len(rows) and (kind == "pooled" or not is_small(rows)):
            groups[_unused(wanted, groups)] = Group(kind, rows, is_small(rows))
            pooled[rows] = False

    largest = np.argsort(-np.bincount(codes), kind="stable")[:MOST_SEGMENTS]
    for code in np.sort(largest):
        add(name(code), "band" if edges else "value", present[codes == code])
    add(_MISSING, "missing", np.setdiff1d(np.arange(len(values)), present))
    add(_POOLED, "pooled", np.flatnonzero(pooled))
    return Grouping(groups, edges)


def _edges_for(numbers: Array, earlier: Sequence[float]) -> tuple[float, ...]:
    edges = tuple(sorted(set(earlier)))
    if edges and np.sum(np.bincount(np.digitize(numbers, edges)) >= LEAST_ROWS) > 1:
        return edges
    if len(np.unique(numbers)) <= MOST_NUMBERS:
        return ()
    return _round_edges(np.sort(numbers[np.isfinite(numbers)])) or edges


def _round_edges(ordered: Array) -> tuple[float, ...]:
    """Edges for up to five bands of about equal size. A band holds its lower edge.

    Each is the roundest number in a range that spans half a band, so no one row decides it.
    """
    edges, start = [], 0
    for bands_left in range(_BANDS, 1, -1):
        size = (len(ordered) - start) // bands_left
        slack = size // 4
        if size - slack < LEAST_ROWS:
            continue
        low, high = ordered[[start + size - slack, start + size + slack]]
        if low == high:  # A common value fills that range, so the edge goes before or after it.
            first, after = ordered.searchsorted(low), ordered.searchsorted(low, side="right")
            if first - start >= max(2 * slack, LEAST_ROWS + slack):
                low = ordered[first - slack]
            elif len(ordered) - after >= LEAST_ROWS:
                high = ordered[min(after + slack, len(ordered) - LEAST_ROWS)]
            else:
                continue
        edges.append(_roundest(float(low), float(high)))
        start = int(ordered.searchsorted(edges[-1]))
    return tuple(edges)


def _roundest(low: float, high: float) -> float:
    """The number above `low`, and at most `high`, with the fewest digits. A last 5 is half one."""
    least, most = Fraction(repr(low)), Fraction(repr(high))
    powers = (Fraction(10) ** n for n in count(math.ceil(math.log10(max(-low, high))) + 1, -1))
    steps = (step for power in powers for step in (power, power / 2))
    step = next(step for step in steps if most // step > least // step)
    return float(step * ((least // step + 1 + most // step) // 2))


def _band_names(edges: Sequence[float]) -> list[str]:
    ends = list(map(_number, edges))
    between = (f"{low} to under {high}" for low, high in pairwise(ends))
    return [f"under {ends[0]}", *between, f"{ends[-1]} and over"]


def _number(value: float) -> str:
    return repr(float(value) + 0).removesuffix(".0")  # Adding 0 turns -0 into 0.


def _shortened(text: str) -> str:
    return text if len(text) <= _NAME_LENGTH else f"{text[:_NAME_LENGTH]}..."


def _unused(name: str, taken: Collection[str]) -> str:
    """The name, with a number after it if it is taken, as when a real value is `(pooled)`."""
    numbered = (f"{name} {number}" for number in count(2))
    return next(each for each in numbered if each not in taken) if name in taken else name
