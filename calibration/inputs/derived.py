"""Finding the columns that are an exact sum, difference, product or ratio of two others.

A few rows are projected to one random number a column, or for products their logarithms are. A sum
of columns is then a sum of those numbers, which a sort finds among all pairs. Each find is
confirmed on every row. The cost is O(columns^2 log columns), plus one pass over the data.

The arithmetic must be exact to six digits, so a rounded ratio, a logarithm or a sum of three is not
found. Constant columns and dummies are never taken to be derived.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from calibration.checks import Alarm
from calibration.inputs.relations import in_formula
from calibration.inputs.survey import ENOUGH_VALUES, Survey
from calibration.inputs.tolerances_file import toml_key, toml_text
from guard.bundle.preprocessing import Preprocessing
from guard.bundle.relations import Relations
from guard.errors import quote
from guard.tensors import Array

_SAMPLE_ROWS, _SCREEN_ROWS, _PROBE_ROWS = 2000, 64, 8
_MOST_PAIRS = 4096  # The pairs that are tried for one column.
_SIX_DIGITS, _FLOAT32 = 5e-6, 2.0**-23
_CLEARLY = 10  # Times the rounding.
_INFORMATIVE_ROWS = 10
_OPERATORS = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide}
_NOUNS = {"+": "sum", "-": "difference", "*": "product", "/": "ratio"}


class Derivation(NamedTuple):
    """The equation `result = first sign second`, in which columns go by their places."""

    result: int
    first: int
    sign: str
    second: int

    @property
    def places(self) -> tuple[int, int, int]:
        return self.result, self.first, self.second

    def formula(self, names: Sequence[str]) -> str:
        return f"{in_formula(names[self.first])} {self.sign} {in_formula(names[self.second])}"

    def line(self, names: Sequence[str]) -> str:
        """The derivation as a line under [derived] in a tolerances file."""
        return f"{toml_key(names[self.result])} = {toml_text(self.formula(names))}"

    def tally(self, rows: Array) -> Array:
        """Five counts among `rows`, which are [rows, columns].

        They count the rows that break the equation, the rows that can test it, and the rows whose
        result is clearly apart from 0, from `first` and from `second`.
        """
        own, first, second = (rows[:, place] for place in self.places)
        with np.errstate(all="ignore"):
            value = _OPERATORS[self.sign](first, second)
            parts = np.abs(first) + np.abs(second) if self.sign in "+-" else np.abs(value)
            rounding = _SIX_DIGITS * np.abs(value) + _FLOAT32 * parts
            is_usable = np.isfinite(value) & ~np.isnan(own)
            apart = (np.abs(own - other) > _CLEARLY * rounding for other in (0, first, second))
            marks = np.array([np.abs(own - value) > rounding, is_usable, *apart])
        return np.asarray((marks & is_usable).sum(axis=1))


def undeclared(
    survey: Survey, preprocessing: Preprocessing, codes: Collection[int], moving: set[str]
) -> Alarm | None:
    """An alarm if a column is worked out from two others, and could change apart from them."""
    relations, names = preprocessing.relations or Relations(), survey.names
    tied = [{name, *formula.names} for name, formula in relations.formulas.items()]
    tied += [set(formula.names) for formula in relations.conditions if "==" in formula.text]
    for found in find_derivations(survey, codes):
        result, first, second = three = [names[place] for place in found.places]
        is_declared = result in relations.formulas or any(each.issuperset(three) for each in tied)
        if not is_declared and not moving.isdisjoint(three):
            return Alarm(
                "derived",
                f"the column {quote(result)} is the {_NOUNS[found.sign]} of {quote(first)} and "
                f"{quote(second)} in every row, and would change apart from them; put "
                f"{found.line(names)} under [derived] in --tolerances FILE, as `guard tolerances "
                "DATA` does",
            )
    return None


def find_derivations(survey: Survey, codes: Collection[int] = ()) -> list[Derivation]:
    """One derivation for each three columns that arithmetic ties, sorted by the result's place.

    The rightmost column that can be the result is taken as such.
    """
    places = [
        place
        for place, values in enumerate(survey.values)
        if values.are_enough and values.low < values.high and survey.vocabularies[place] is None
        if place not in codes or values.is_dummy
    ]
    if len(places) < 3:
        return []
    dataset, rng = survey.dataset, np.random.default_rng(0)
    index = np.sort(rng.choice(len(dataset), min(len(dataset), _SAMPLE_ROWS), replace=False))
    sample = np.asfortranarray(survey.rows(dataset.x[index]))
    numbers = np.ascontiguousarray(sample[:, places])
    is_binary = np.array([survey.values[place].is_binary for place in places])
    ties = {
        (places[whole], places[min(one, other)], places[max(one, other)], sign)
        for sign, whole, one, other in _candidate_triples(numbers, np.flatnonzero(~is_binary), rng)
    }
    candidates = {
        tie: [
            way
            for way in _rearrangements(*tie)
            if not survey.values[way.result].is_binary and not way.tally(sample)[0]
        ]
        for tie in ties
    }
    tallies = {way: np.zeros(5, int) for each in candidates.values() for way in each}
    for rows in map(np.asfortranarray, survey.chunks()) if tallies else ():
        tallies = {way: n + way.tally(rows) for way, n in tallies.items() if not n[0]}
    right = {
        way
        for way, (wrong, usable, *informative) in tallies.items()
        if not wrong and usable >= ENOUGH_VALUES and min(informative) >= _INFORMATIVE_ROWS
    }
    return sorted(max(found) for each in candidates.values() if (found := right.intersection(each)))


def _rearrangements(whole: int, one: int, other: int, sign: str) -> list[Derivation]:
    """The three ways to state that `whole` is the sum or the product of `one` and `other`."""
    inverse = "-" if sign == "+" else "/"
    return [
        Derivation(whole, one, sign, other),
        Derivation(one, whole, inverse, other),
        Derivation(other, whole, inverse, one),
    ]


def _candidate_triples(
    sample: Array, columns: Array, rng: np.random.Generator
) -> Iterator[tuple[str, int, int, int]]:
    """Each sign, whole and two parts that add up or multiply in a few rows.

    The rows are those in which one of the `columns` is neither missing nor 0. A result is missing
    wherever a part is, so in its rows the other two have values.
    """
    weights = rng.uniform(1, 2, _PROBE_ROWS)
    for own in columns.tolist():
        usable = np.flatnonzero(np.abs(sample[:, own]) > 0)
        if len(usable) < _PROBE_ROWS:
            continue
        screen = sample[rng.permutation(usable)[:_SCREEN_ROWS]]
        rows = screen[:_PROBE_ROWS]
        with np.errstate(divide="ignore"):
            logarithms = np.log(np.abs(rows))
        # A column that is 0 in all of these rows would add up with any column and its copy.
        terms = np.where(rows.any(axis=0), rows, np.nan)
        for sign, x, sizes in (("+", terms, np.abs(terms)), ("*", logarithms, np.ones(rows.shape))):
            triples = np.r_[
                np.insert(_pairs(x, sizes, weights, own, 1), 0, own, axis=1),
                np.insert(_pairs(x, sizes, weights, own, -1), 1, own, axis=1),
            ]
            for whole, one, other in triples[_hold(sign, *screen.T[triples.T])].tolist():
                yield sign, whole, one, other


def _hold(sign: str, whole: Array, one: Array, other: Array) -> Array:
    """Which triples of columns no row contradicts. The arguments are [triples, rows]."""
    size = np.abs(whole) + (np.abs(one) + np.abs(other)) * (sign == "+")
    is_off = np.abs(whole - _OPERATORS[sign](one, other)) > 4 * _SIX_DIGITS * size
    is_off &= (one != 0) & (other != 0) | (sign == "+")  # A ratio's divisor may be 0.
    return np.asarray(~is_off.any(axis=1))


def _pairs(x: Array, sizes: Array, weights: Array, own: int, way: int) -> Array:
    """The pairs of columns of `x` for which `own` is the first plus `way` times the second."""
    folded, errors = weights @ x, 4 * _SIX_DIGITS * sizes
    places = np.flatnonzero(np.isfinite(folded) & (np.arange(len(folded)) != own))
    places = places[folded[places].argsort()]
    wanted, error = way * (folded[own] - folded[places]), weights @ errors
    starts, ends = (
        folded[places].searchsorted(wanted + side * (error[own] + error[places]))
        for side in (-1, 1)
    )
    counts = np.minimum(ends - starts, max(_PROBE_ROWS, _MOST_PAIRS // max(1, len(places))))
    first = places.repeat(counts)
    second = places[np.arange(counts.sum()) + (starts + counts - counts.cumsum()).repeat(counts)]
    apart = np.abs(x[:, first] + way * x[:, second] - x[:, [own]])
    fits = (apart <= errors[:, first] + errors[:, [own]]).all(axis=0) & (first != second)
    return np.asarray(np.c_[first, second][fits])
