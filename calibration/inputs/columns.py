"""From the model, the data, --integer, --categorical and --may-be-missing to each column's kind."""

import math
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import msgspec
import numpy as np

from calibration.checks import Alarm
from calibration.config import Costs, ProblemSettings
from calibration.data.dataset import Dataset
from calibration.data.reading import names_in
from calibration.graph.encoder.lookups import Lookup
from calibration.graph.importing import OnnxFile
from calibration.inputs.scales import feature_place
from guard.bundle.columns import Column
from guard.bundle.preprocessing import Preprocessing
from guard.errors import GuardError, printable, quote
from guard.tensors import Array

_BOOLEAN = Lookup({0, 1}, encoded=True, closed=True)
_MAX_CATEGORIES = 2000
# All texts that the model does not know share its last code. They are covered only if this share of
# the rows has one, so that a stray typo does not hide every later misspelling.
_USUAL_SHARE = 0.005
_EXACT_WHOLE_NUMBERS = 1 << 24  # In float32, which rows are measured in.


@dataclass(frozen=True)
class _Input:
    """What the model says of one column."""

    kind: str  # Of its numpy type.
    texts: tuple[str, ...] | None
    lookup: Lookup
    served: Column  # As a capture had it.

    @property
    def is_special(self) -> bool:
        return self.kind != "f" or self.lookup.encoded or self.served != Column()


@dataclass(frozen=True)
class _Values:
    """What the data says of one column, over all rows."""

    low: float
    high: float
    has_missing: bool
    whole: bool
    distinct: tuple[float, ...]  # Only where it may have categories.


@dataclass(frozen=True)
class ColumnOptions:
    """What the flags say, by each feature's number."""

    integer: set[int]
    auto_integer: bool
    category_costs: dict[int, float]
    missing_costs: dict[int, float]
    frozen: set[int]

    @classmethod
    def of(cls, settings: ProblemSettings, preprocessing: Preprocessing, eps: float | None) -> Self:
        integer = settings.integer
        frozen = {feature_place("--freeze", preprocessing, name) for name in settings.freeze}
        return cls(
            {feature_place("--integer", preprocessing, name) for name in integer if name != "auto"},
            "auto" in integer,
            _costs("--categorical", settings.categorical, preprocessing, frozen, eps),
            _costs("--may-be-missing", settings.may_be_missing, preprocessing, frozen, eps),
            frozen,
        )

    def column(self, place: int, given: _Input, values: _Values) -> Column:
        served = given.served
        is_free = place not in self.frozen
        return Column(
            integer=given.kind in "iub" or place in self.integer or served.integer,
            gaps=values.has_missing,
            texts=given.texts,
            category_cost=self.category_costs.get(place, served.category_cost) if is_free else None,
            missing_cost=self.missing_costs.get(place, served.missing_cost) if is_free else None,
            split=given.lookup.split,
        )


def with_columns(
    preprocessing: Preprocessing,
    dataset: Dataset,
    file: OnnxFile,
    settings: ProblemSettings,
    eps: float | None,
) -> tuple[Preprocessing, list[Alarm], list[str]]:
    """The preprocessing with each column's kind and costs, and any alarms and warnings."""
    asked = settings.integer or settings.categorical or settings.may_be_missing
    typed = () if file.encoder.input_map.levels else file.encoder.input_map.typed
    if len(preprocessing.row_shape) != 1:
        if asked:
            raise GuardError(
                "--integer, --categorical and --may-be-missing need a model with flat rows, and "
                f"this one takes {list(preprocessing.row_shape)}; leave them out"
            )
        return preprocessing, [], []
    if typed and preprocessing.normalises:
        raise GuardError(
            "--mean and --std would change the model's integer and text inputs; leave them out"
        )
    inputs = _inputs(preprocessing, dataset, file)
    if not (asked or file.takes_gaps or any(each.is_special for each in inputs)):
        return _checked(preprocessing), [], []

    options = ColumnOptions.of(settings, preprocessing, eps)
    is_category = [
        each.texts is not None or place in options.category_costs or each.served.seen is not None
        for place, each in enumerate(inputs)
    ]
    listed = [is_it or each.lookup.encoded for is_it, each in zip(is_category, inputs, strict=True)]
    found = _survey(preprocessing, dataset, listed)
    low, high = (np.broadcast_to(side, len(inputs)).tolist() for side in preprocessing.limits())
    table = []
    alarms, warnings = [], []
    for place, (each, values) in enumerate(zip(inputs, found, strict=True)):
        name = quote(preprocessing.feature_name(place))
        column = options.column(place, each, values)
        _check_kind(name, column, values, each.kind, file.takes_gaps)
        if listed[place]:
            unknown = dataset.unknown_texts.get(place, Counter())
            _check_answerable(name, column, values, each.lookup, unknown)
            column = _with_categories(name, column, values, each.lookup, is_category[place])
            if 0 < unknown.total() < _USUAL_SHARE * len(dataset):
                column = msgspec.structs.replace(column, seen=values.distinct[:-1])
            if column.seen is None and place not in options.frozen and each.kind != "b":
                warnings.append(
                    f"The model takes {name} as codes for categories, and they move by whole steps "
                    "here: give --categorical if any may become any other, or --freeze if they "
                    "cannot change."
                )
            if unknown and (alarm := _unknown_texts(name, column, unknown, len(dataset))):
                alarms.append(alarm)
        else:
            whole = column.integer or (options.auto_integer and values.whole)
            column = _with_span(column, values, whole, low[place], high[place])
        table.append(column)

    if any(is_category):
        scale = np.where(is_category, 0, preprocessing.scale or 1.0)
        preprocessing = replace(preprocessing, scale=tuple(scale.tolist()))
    return _checked(replace(preprocessing, table=tuple(table))), alarms, warnings


def _inputs(preprocessing: Preprocessing, dataset: Dataset, file: OnnxFile) -> list[_Input]:
    (count,) = preprocessing.row_shape
    typed = () if file.encoder.input_map.levels else file.encoder.input_map.typed
    kinds = [part.dtype.kind for part in typed for _ in range(part.row_shape[0])] or ["f"] * count
    texts = dataset.texts or (None,) * count
    if [each is not None for each in texts] != [kind == "O" for kind in kinds]:
        raise GuardError("the model's text inputs are not the data's; give a table that has them")
    # What the graph looks up is the normalised value, which says nothing of the data's own.
    is_traced = len(file.encoder.lookups) == count and not preprocessing.normalises
    lookups = file.encoder.lookups if is_traced else (Lookup(),) * count
    served = None if dataset.capture is None else dataset.capture.preprocessing.table
    return [
        _Input(kind, own, _BOOLEAN if kind == "b" else lookup, column)
        for kind, own, lookup, column in zip(
            kinds, texts, lookups, served or (Column(),) * count, strict=True
        )
    ]


def _costs(
    flag: str,
    given: Costs | None,
    preprocessing: Preprocessing,
    frozen: set[int],
    eps: float | None,
) -> dict[int, float]:
    """Each named feature's cost. One that is left out is 1, provided that it then counts at eps."""
    costs = {}
    for name, cost in (
        given if isinstance(given, Mapping) else dict.fromkeys(names_in(given))
    ).items():
        place = feature_place(flag, preprocessing, name)
        if cost is None and eps is not None and eps < 1 and place not in frozen:
            raise GuardError(
                f"{flag} gives {quote(name)} no cost, and the usual 1 counts only from --eps 1 on; "
                f"give {printable(name)}=COST: a cost up to eps counts, and a higher one does not"
            )
        if cost is not None and not 0 < cost < math.inf:
            raise GuardError(f"{flag} gives {quote(name)} the cost {cost:g}; give one above 0")
        costs[place] = float(cost or 1)
    return costs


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
    if kind in "iub" and values.has_missing:
        raise GuardError(
            f"the column {name} has gaps, which the model's integer input cannot hold; fill them "
            "in as your clients do, or remove those rows"
        )
    if column.missing_cost is not None and (kind in "iub" or (kind == "f" and not takes_gaps)):
        raise GuardError(
            f"--may-be-missing names {name}, but the model takes no gaps there; leave it out"
        )


def _named(column: Column, lookup: Lookup) -> set[float]:
    """The values that the model looks up, as a row holds them."""
    if column.texts is None:
        return lookup.values
    return {place for place, text in enumerate(column.texts) if text in lookup.values}


def _check_answerable(
    name: str, column: Column, values: _Values, lookup: Lookup, texts: Counter[str]
) -> None:
    if lookup.closed and (unknown := set(values.distinct) - _named(column, lookup)):
        raise GuardError(
            f"the column {name} holds {quote(min(texts or unknown))}, for which the model has no "
            "answer; remove those rows, or export it to ignore unknown categories"
        )


def _with_categories(
    name: str, column: Column, values: _Values, lookup: Lookup, is_category: bool
) -> Column:
    may_be_missing = values.has_missing or column.missing_cost is not None
    closed = lookup.closed and "" not in lookup.values
    if closed and column.texts is not None and may_be_missing:
        raise GuardError(
            f"the model has no answer for a gap in the column {name}; fill in its empty cells, "
            "and leave it out of --may-be-missing"
        )
    categories = sorted(map(float, _named(column, lookup).union(values.distinct)))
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


def _unknown_texts(name: str, column: Column, unknown: Counter[str], rows: int) -> Alarm | None:
    """An alarm if the data lacks some of the model's texts, and has others in their place."""
    absent = [
        text for code, text in enumerate(column.texts or ()) if code not in (column.seen or ())
    ]
    plain = {_plain(text): text for text in absent}
    misspelt = next((text for text in unknown if _plain(text) in plain), None)
    if misspelt is not None:
        found = f"has {quote(misspelt)}, and the model knows only {quote(plain[_plain(misspelt)])}"
    elif absent and 2 * unknown.total() > rows:
        commonest = [text for text, _ in unknown.most_common(3)]
        found = (
            f"has texts that the model does not know in most rows, such as {quote(commonest)}, "
            f"and none of its {quote(absent)}"
        )
    else:
        return None
    return Alarm("unknown-texts", f"the column {name} {found}; spell them as the model does")


def _plain(text: str) -> str:
    """Without case, accents, spaces or punctuation."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", text).casefold())) or text


def _checked(preprocessing: Preprocessing) -> Preprocessing:
    costs = ((each.category_cost, each.missing_cost) for each in preprocessing.table or ())
    if not any(preprocessing.scale or [1]) and not any(map(any, costs)):
        raise GuardError(
            "--scale and --freeze leave no feature that can change; give positive scales, or name "
            "a text column with --categorical"
        )
    return preprocessing
