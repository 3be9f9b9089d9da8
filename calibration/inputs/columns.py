"""From the model, the data, --integer, --categorical and --may-be-missing to each column's kind."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import msgspec
import numpy as np

from calibration.data.dataset import Dataset
from calibration.data.reading import names_in
from calibration.data.scales import feature_place
from calibration.models.lookups import Lookup
from calibration.models.onnx_file import OnnxFile
from guard.bundle.columns import Column
from guard.bundle.preprocessing import Preprocessing
from guard.errors import GuardError, quote
from guard.tensors import Array

Costs: TypeAlias = Mapping[Any, float] | Iterable[str | int]

_MAX_CATEGORIES = 2000
_EXACT_WHOLE_NUMBERS = 1 << 24  # In float32, which rows are measured in.


@dataclass(frozen=True)
class Wishes:
    """What the flags say, by each feature's number."""

    integer: set[int]
    auto_integer: bool
    category_costs: dict[int, float]
    missing_costs: dict[int, float]
    frozen: set[int]

    @classmethod
    def of(cls, options: Mapping[str, Any], preprocessing: Preprocessing) -> "Wishes":
        integer = names_in(options.get("integer"))
        frozen = names_in(options.get("freeze"))
        return cls(
            {feature_place("--integer", preprocessing, name) for name in integer if name != "auto"},
            "auto" in integer,
            _costs("--categorical", options.get("categorical"), preprocessing),
            _costs("--may-be-missing", options.get("may_be_missing"), preprocessing),
            {feature_place("--freeze", preprocessing, name) for name in frozen},
        )


@dataclass(frozen=True)
class _Values:
    """Of one column, over all rows."""

    low: float
    high: float
    gaps: bool
    whole: bool
    distinct: tuple[float, ...]  # Only where it may have categories.


def with_columns(
    preprocessing: Preprocessing, dataset: Dataset, file: OnnxFile, options: Mapping[str, Any]
) -> tuple[Preprocessing, list[str]]:
    """And the doubts that they raise."""
    asked = any(options.get(name) for name in ("integer", "categorical", "may_be_missing"))
    typed = file.input_map.typed
    if len(preprocessing.row_shape) != 1:
        if asked:
            raise GuardError(
                "--integer, --categorical and --may-be-missing need a model with flat rows, and "
                f"this one takes {list(preprocessing.row_shape)}; leave them out"
            )
        return preprocessing, []
    if typed and preprocessing.normalises:
        raise GuardError(
            "--mean and --std would change the model's integer and text inputs; leave them out"
        )
    (count,) = preprocessing.row_shape
    served = None if dataset.capture is None else dataset.capture.preprocessing.table
    lookups = [Lookup() for _ in range(count)]
    if len(file.lookups) == count and not preprocessing.normalises:
        lookups = list(file.lookups)
    if not (asked or typed or served or file.takes_gaps or any(each.encoded for each in lookups)):
        return _checked(preprocessing), []

    wishes = Wishes.of(options, preprocessing)
    texts = dataset.texts or (None,) * count
    if [each is None for each in texts] != [each is None for each in file.input_map.texts] and any(
        each is not None for each in (*texts, *file.input_map.texts)
    ):
        raise GuardError("the model's text inputs are not the data's; give a table that has them")
    kinds = [part.dtype.kind for part in typed for _ in range(part.row_shape[0])] or ["f"] * count
    before = served or (Column(),) * count
    is_category = [
        texts[place] is not None or place in wishes.category_costs or before[place].seen is not None
        for place in range(count)
    ]
    listed = [is_category[n] or lookups[n].encoded or kinds[n] == "b" for n in range(count)]
    found = _survey(preprocessing, dataset, listed)
    low, high = (np.broadcast_to(side, count).tolist() for side in preprocessing.limits())

    table = []
    doubts = []
    for place, values in enumerate(found):
        name = quote(preprocessing.feature_name(place))
        column = Column(
            integer=kinds[place] in "iub" or place in wishes.integer or before[place].integer,
            gaps=values.gaps,
            texts=texts[place],
            category_cost=wishes.category_costs.get(place, before[place].category_cost),
            missing_cost=wishes.missing_costs.get(place, before[place].missing_cost),
        )
        _check_kind(name, column, values, kinds[place], file.takes_gaps)
        if place in wishes.frozen:
            column = msgspec.structs.replace(column, category_cost=None, missing_cost=None)
        if listed[place]:
            lookup = Lookup({0, 1}, True, True) if kinds[place] == "b" else lookups[place]
            column = _with_categories(name, column, values, lookup, is_category[place])
            if column.texts is None:
                inside = (v for v in column.categories or () if low[place] <= v <= high[place])
                column = (
                    column
                    if column.closed
                    else msgspec.structs.replace(column, categories=tuple(inside))
                )
            doubts += _doubts(name, column, lookup, place in wishes.frozen or kinds[place] == "b")
        else:
            whole = column.integer or (wishes.auto_integer and values.whole)
            column = _with_span(column, values, whole, low[place], high[place])
        table.append(column)

    if any(is_category):
        scale = np.where(is_category, 0, preprocessing.scale or 1.0)
        preprocessing = replace(preprocessing, scale=tuple(scale.tolist()))
    return _checked(replace(preprocessing, table=tuple(table))), doubts


def _costs(flag: str, given: Costs | None, preprocessing: Preprocessing) -> dict[int, float]:
    costs = given if isinstance(given, Mapping) else dict.fromkeys(names_in(given), 1.0)
    for name, cost in costs.items():
        if not 0 < cost < math.inf:
            raise GuardError(f"{flag} gives {quote(name)} the cost {cost:g}; give one above 0")
    return {feature_place(flag, preprocessing, name): float(cost) for name, cost in costs.items()}


def _survey(
    preprocessing: Preprocessing, dataset: Dataset, listed: Sequence[bool]
) -> list[_Values]:
    low, high = np.full((2, len(listed)), np.nan)
    gaps, fractions = np.zeros((2, len(listed)), bool)
    distinct: dict[int, Array] = {place: np.empty(0) for place in np.flatnonzero(listed).tolist()}
    for chunk in dataset.chunks():
        rows = preprocessing.arrange(chunk)
        low = np.fmin(low, np.fmin.reduce(rows))
        high = np.fmax(high, np.fmax.reduce(rows))
        gaps |= np.isnan(rows).any(axis=0)
        fractions |= (rows > np.floor(rows)).any(axis=0)
        distinct = {place: np.union1d(seen, rows[:, place]) for place, seen in distinct.items()}
    values = {place: tuple(seen[~np.isnan(seen)].tolist()) for place, seen in distinct.items()}
    return [
        _Values(float(low[n]), float(high[n]), bool(gaps[n]), not fractions[n], values.get(n, ()))
        for n in range(len(listed))
    ]


def _check_kind(name: str, column: Column, values: _Values, kind: str, takes_gaps: bool) -> None:
    if column.integer and column.texts is not None:
        raise GuardError(f"--integer names {name}, which is text; give it to --categorical")
    if column.integer and not values.whole:
        remedy = "leave it out of --integer" if kind == "f" else "repair those cells"
        raise GuardError(f"the column {name} must be whole numbers, but has fractions; {remedy}")
    if kind in "iub" and values.gaps:
        raise GuardError(
            f"the column {name} has gaps, which the model's integer input cannot hold; fill them "
            "in as your clients do, or remove those rows"
        )
    if column.missing_cost is not None and (kind in "iub" or (kind == "f" and not takes_gaps)):
        raise GuardError(
            f"--may-be-missing names {name}, but the model takes no gaps there; leave it out"
        )


def _with_categories(
    name: str, column: Column, values: _Values, lookup: Lookup, is_category: bool
) -> Column:
    named = lookup.values
    if column.texts is not None:
        named = {place for place, text in enumerate(column.texts) if text in named}
    if lookup.closed and (unknown := set(values.distinct) - named):
        shown = min(unknown) if column.texts is None else column.text(min(unknown))
        raise GuardError(
            f"the column {name} holds {quote(shown)}, for which the model has no answer; remove "
            "those rows, or export it to ignore unknown categories"
        )
    is_gap_possible = values.gaps or column.missing_cost is not None
    closed = lookup.closed and "" not in lookup.values
    if closed and column.texts is not None and is_gap_possible:
        raise GuardError(
            f"the model has no answer for a gap in the column {name}; fill in its empty cells, "
            "and leave it out of --may-be-missing"
        )
    categories = sorted(map(float, named.union(values.distinct)))
    if max(map(abs, categories), default=0) > _EXACT_WHOLE_NUMBERS:
        raise GuardError(
            f"the column {name} has codes above {_EXACT_WHOLE_NUMBERS:,}, which float32 cannot "
            "tell apart; number them from 0, or export the model with them as text"
        )
    if column.category_cost is not None and len(categories) > _MAX_CATEGORIES:
        raise GuardError(
            f"--categorical names {name}, which has {len(categories):,} values, over the limit of "
            f"{_MAX_CATEGORIES:,}; leave it out, or --freeze it"
        )
    return msgspec.structs.replace(
        column,
        integer=column.integer or not is_category,
        categories=tuple(categories),
        closed=closed,
        seen=values.distinct if is_category else None,
    )


def _with_span(column: Column, values: _Values, whole: bool, low: float, high: float) -> Column:
    """A missing value may appear within its bounds, or on an open side, within the data's range."""
    span = None
    low = low if math.isfinite(low) else values.low
    high = high if math.isfinite(high) else values.high
    if column.missing_cost is not None and low <= high:
        span = (float(math.ceil(low)), float(math.floor(high))) if whole else (low, high)
    return msgspec.structs.replace(column, integer=whole, span=span)


def _doubts(name: str, column: Column, lookup: Lookup, is_settled: bool) -> list[str]:
    if column.seen is None and not is_settled:
        return [
            f"The model takes {name} as codes for categories, and they move by whole steps here: "
            "give --categorical if any may become any other, or --freeze if they cannot change."
        ]
    texts = [column.text(code) for code in column.seen or ()] if column.texts else []
    unknown = [text for text in texts if text not in lookup.values]
    if lookup.values and 2 * len(unknown) > len(texts):
        return [
            f"The model knows few of the texts in {name}: the data has {quote(unknown)}, and the "
            f"model {quote(sorted(lookup.values))}. Check how they are spelled."
        ]
    return []


def _checked(preprocessing: Preprocessing) -> Preprocessing:
    costs = ((each.category_cost, each.missing_cost) for each in preprocessing.table or ())
    if not any(preprocessing.scale or [1]) and not any(map(any, costs)):
        raise GuardError(
            "--scale and --freeze leave no feature that can change; give positive scales, or name "
            "a text column with --categorical"
        )
    return preprocessing
