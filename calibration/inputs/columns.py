"""Compiling the column options, the model's inputs and the data into a threat model of flat rows.

In a table with named columns, the defaults follow the data, so that an adversarial example is a row
that could occur. Whole numbers stay whole, a column that is never negative stays so, and dummies
and codes are fixed categories. All but the rule for codes need `ENOUGH_VALUES` values. The defaults
hold neither for arrays and pixels, nor for a threat model from a bundle or a capture.
"""

import math
import unicodedata
from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec
import numpy as np

from calibration.checks import Alarm
from calibration.config import Range
from calibration.graph.encoder.lookups import Lookup
from calibration.graph.importing import OnnxFile
from calibration.inputs.column_options import Category, ColumnOption, ColumnOptions
from calibration.inputs.survey import EXACT_WHOLE_NUMBERS, Survey, Values
from calibration.inputs.tolerances import category_number
from calibration.inputs.tolerances_file import TolerancesError
from guard.bundle.columns import Column, Tolerance
from guard.bundle.preprocessing import Preprocessing, value_limits
from guard.bundle.relations import Relations
from guard.errors import GuardError, printable, quote

_BOOLEAN = Lookup({0, 1}, encoded=True, closed=True)
_MAX_CATEGORIES = 2000
# All texts that the model does not know share its last code. They are covered only if this share of
# the rows has one, so that a stray typo does not hide every later misspelling.
_USUAL_SHARE = 0.005
_DUMMY = (0.0, 1.0)


@dataclass(frozen=True)
class _Input:
    """What the model says of one column."""

    kind: str  # Of its numpy type.
    vocabulary: tuple[str, ...] | None
    lookup: Lookup

    @property
    def is_special(self) -> bool:
        return self.kind != "f" or self.lookup.encoded or self.lookup.marker is not None

    @property
    def is_tested(self) -> bool:
        """Whether trees test the column for equality, as they do with codes.

        One tested value beside thresholds is only a marker in a column of numbers, such as -1.
        """
        lookup = self.lookup
        return lookup.split and sum(map(math.isfinite, lookup.values)) > bool(lookup.thresholds)


class _Feature(NamedTuple):
    column: Column
    scale: float | None
    bounds: Range = (None, None)


class ModelColumns:
    """A model's columns and their data, from which `compile` builds the threat model.

    `codes` has the places of the number columns that the model takes as categories. `compile` fills
    `alarms` and `warnings`.
    """

    def __init__(self, survey: Survey, file: OnnxFile) -> None:
        self._survey, self._takes_missing = survey, file.takes_missing
        self._inputs = _inputs(survey, file)
        has_trees = any(node.op_type.startswith("TreeEnsemble") for node in file.graph.nodes)
        # Proofs cannot follow whole numbers through a normalisation to the trees' thresholds, and
        # an input of levels has its own rounding.
        self._infers_integers = not (
            (has_trees and survey.preprocessing.normalises) or file.encoder.input_map.levels
        )
        self.codes = {
            place
            for place, each in enumerate(self._inputs if survey.has_defaults else ())
            if each.vocabulary is None
            and (each.lookup.encoded or (each.is_tested and survey.values[place].whole))
        }
        self.alarms: list[Alarm] = []
        self.warnings: list[str] = []

    def compile(self, options: ColumnOptions, eps: float | None) -> Preprocessing:
        """The preprocessing with each column's scale, bounds and kind, and their relations."""
        preprocessing, relations = self._survey.preprocessing, options.relations
        infers = self._survey.has_defaults and not options.is_inherited
        is_asked = options.auto_integer or set(options.columns) != {ColumnOption()}
        has_table = self._takes_missing or any(each.is_special for each in self._inputs)
        if not (infers or is_asked or has_table or relations != Relations()):
            return replace(preprocessing, scale=None, feature_bounds=None)
        try:
            self._check_formulas(options)
            columns, scales, bounds = zip(*self._features(options, infers, eps), strict=True)
        except TolerancesError as error:
            raise GuardError(f"{options.file or 'the inherited threat model'}: {error}") from error
        has_table |= relations != Relations() or any(c != Column(split=c.split) for c in columns)
        return replace(
            preprocessing,
            scale=None if set(scales) == {None} else tuple(1.0 if s is None else s for s in scales),
            feature_bounds=None if set(bounds) == {(None, None)} else bounds,
            table=columns if has_table else None,
            relations=None if relations == Relations() else relations,
        )

    def _features(self, options: ColumnOptions, infers: bool, eps: float | None) -> list[_Feature]:
        survey, relations = self._survey, options.relations
        members = {name for group in relations.one_hot for name in group.columns}

        def is_category(place: int, option: ColumnOption) -> bool:
            is_found = infers and (place in self.codes or survey.is_dummy(place))
            is_stated = option.is_category or survey.vocabularies[place] is not None
            return is_stated or (is_found and not option.is_named)

        categories = {n for n, option in enumerate(options.columns) if is_category(n, option)}
        encoded = {place for place, each in enumerate(self._inputs) if each.lookup.encoded}
        distinct = survey.distinct(categories | encoded)
        features = []
        for place, (name, option) in enumerate(zip(survey.names, options.columns, strict=True)):
            if name in relations.formulas:
                feature = _Feature(self._kind(place, ColumnOption()), 0.0)
            elif name in members:
                column = self._kind(place, ColumnOption())
                feature = _Feature(
                    msgspec.structs.replace(column, categories=_DUMMY, seen=_DUMMY), 0.0
                )
            elif place in categories:
                column = self._listed(place, option, distinct[place], True, options.is_inherited)
                feature = _Feature(column, 0.0, self._bounds(place, option))
            else:
                if options.auto_integer and survey.values[place].whole:
                    option = replace(option, integer=True, inferred_integer=False)
                option = self._with_defaults(place, option) if infers else option
                feature = self._number(place, option, distinct.get(place), eps)
            features.append(feature)
        return features

    def _with_defaults(self, place: int, option: ColumnOption) -> ColumnOption:
        """Keep a column that can change to whole numbers, and to 0 or more, if its data is so."""
        values = self._survey.values[place]
        if option.frozen or (option.scale == 0 and option.missing_cost is None):
            return option
        is_open = option.integer is None and self._inputs[place].kind == "f"
        if is_open and self._infers_integers and (values.is_count or place in self.codes):
            option = replace(option, integer=True, inferred_integer=True)
        if values.is_dummy and option.high is None:
            option = replace(option, high=1.0)
        if option.low is None and values.are_enough and values.low >= 0:
            option = replace(option, low=0.0, inferred_minimum=True)
        return option

    def _kind(self, place: int, option: ColumnOption) -> Column:
        """A column's type and costs, if the model and the data allow them."""
        given, values = self._inputs[place], self._survey.values[place]
        column = Column(
            integer=given.kind in "iub" or bool(option.integer),
            has_missing=values.has_missing,
            vocabulary=given.vocabulary,
            category_cost=None if option.frozen else option.category_cost,
            missing_cost=None if option.frozen else option.missing_cost,
            split=given.lookup.split,
            inferred_integer=option.inferred_integer and given.kind == "f",
        )
        name = quote(self._survey.names[place])
        _check_kind(name, column, values, given.kind)
        if column.missing_cost is not None and not (
            given.kind == "O" or (given.kind == "f" and self._takes_missing)
        ):
            if option.key:
                raise TolerancesError(
                    f"{option.key} has may_vanish, but the model takes no missing values in "
                    f"{name}; leave it out"
                )
            raise GuardError(
                f"--may-be-missing names {name}, but the model takes no missing values there; "
                "leave it out"
            )
        return column

    def _number(
        self,
        place: int,
        option: ColumnOption,
        distinct: tuple[float, ...] | None,
        eps: float | None,
    ) -> _Feature:
        """The feature for a column that moves by amounts.

        `distinct` has the column's values if the model looks them up, and is otherwise None.
        """
        values, bounds = self._survey.values[place], self._bounds(place, option)
        if option.step == 1 and values.whole:
            option = replace(option, step=None, integer=True, inferred_integer=False)
        if distinct is None:
            column = self._with_span(place, self._kind(place, option), bounds)
        else:
            column = self._listed(place, option, distinct, False, False)
        column = msgspec.structs.replace(column, inferred_minimum=option.inferred_minimum)
        if option.frozen or option.scale == 0:
            return _Feature(column, 0.0, bounds)
        marker = self._inputs[place].lookup.marker
        column = msgspec.structs.replace(
            column, tolerance=option.tolerance, step=option.step, marker=marker
        )
        name = quote(self._survey.names[place])
        if option.key:
            _check_steps(name, option, column, eps)
        if (distinct is not None or place in self.codes) and not values.is_binary:
            remedies = ("give --categorical", "--freeze")
            free, fixed = ('write "any"', '"fixed"') if option.key else remedies
            self.warnings.append(
                f"The model takes {name} as codes for categories, and they move by whole steps "
                f"here: {free} if any may become any other, or {fixed} if they cannot change."
            )
        if option.scale is None and (each := option.tolerance) is not None:
            typical = max(each.down, each.up, max(each.down_share, each.up_share) * values.size)
            return _Feature(column, float(f"{typical:.2g}") or 1.0, bounds)
        return _Feature(column, option.scale, bounds)

    def _bounds(self, place: int, option: ColumnOption) -> Range:
        """A column's bounds, with None for an open side. A row outside them is refused."""
        survey, values = self._survey, self._survey.values[place]
        low, high = (None if s is None or math.isinf(s) else s for s in (option.low, option.high))
        origin = survey.preprocessing.origin[place] if survey.preprocessing.origin else 0
        least, most = (float(s[0]) + origin for s in value_limits(None, ((low, high),), [origin]))
        if survey.vocabularies[place] is None and (values.low < least or values.high > most):
            own = np.concatenate([rows[:, place] for rows in survey.chunks()])
            row, name = int(((own < least) | (own > most)).argmax()), survey.names[place]
            source = ", as the bundle's data was never negative" * option.inferred_minimum
            message = (
                f"{survey.row_name(row)} has {own[row]:g} for the feature {quote(name)}, outside "
                f"its bounds [{least:g}, {most:g}]{source}; repair the row, or "
            )
            if option.key:
                raise TolerancesError(f"{message}change min and max in {option.key}")
            raise GuardError(f"{message}give other --feature-bounds, such as {printable(name)}=:")
        return low, high

    def _with_span(self, place: int, column: Column, bounds: Range) -> Column:
        """Add the range in which a missing value may appear: the bounds, or else the data's."""
        if column.missing_cost is None:
            return column
        preprocessing, values = self._survey.preprocessing, self._survey.values[place]
        origin = preprocessing.origin[place] if preprocessing.origin else 0
        low, high = (float(s[0]) for s in value_limits(preprocessing.bounds, (bounds,), [origin]))
        low = low if math.isfinite(low) else values.low - origin
        high = high if math.isfinite(high) else values.high - origin
        if not low <= high:
            return column
        whole = float(math.ceil(low)), float(math.floor(high))
        return msgspec.structs.replace(column, span=whole if column.integer else (low, high))

    def _listed(
        self,
        place: int,
        option: ColumnOption,
        distinct: tuple[float, ...],
        is_category: bool,
        is_inherited: bool,
    ) -> Column:
        """A column with a list of values: a category, or codes that move by whole steps."""
        given, dataset = self._inputs[place], self._survey.dataset
        column, name = self._kind(place, option), quote(self._survey.names[place])
        unknown = dataset.unknown_texts.get(place, Counter())
        named = _looked_up(column, given.lookup)
        closed = given.lookup.closed and "" not in given.lookup.values
        _check_answerable(name, column, given.lookup, set(distinct) - named, unknown)
        categories = {float(each) for each in named.union(distinct) if each == each}
        if is_inherited and not closed:  # This sample may lack one that the bundle's had.
            categories |= {n for move in option.moves or () for n in move if isinstance(n, float)}
        origin = self._survey.preprocessing.origin
        _check_categories(name, column, option, categories, bool(origin and origin[place]))
        known: dict[Category, float] = {n: n for n in sorted(categories)}
        if column.vocabulary is not None:
            known = {text: float(n) for n, text in enumerate(column.vocabulary)}
        key = option.key or name
        moves = {
            (category_number(key, start, known), category_number(key, end, known))
            for start, end in (option.moves or () if column.category_cost else ())
        }
        is_rare = 0 < unknown.total() < _USUAL_SHARE * len(dataset)
        column = msgspec.structs.replace(
            column,
            integer=column.integer or not is_category,
            categories=tuple(sorted(categories.union(*moves))),
            closed=closed,
            seen=None if not is_category else distinct[:-1] if is_rare else distinct,
            moves=tuple(sorted(moves)) or None,
        )
        if unknown and (alarm := _unknown_texts_alarm(name, column, unknown, len(dataset))):
            self.alarms.append(alarm)
        return column

    def _check_formulas(self, options: ColumnOptions) -> None:
        """Refuse a formula that reads text or a changing one-hot group, or derives a category."""
        relations, places = options.relations, self._survey.places
        free = {n for group in relations.one_hot if group.cost is not None for n in group.columns}
        formulas = {f"the constraint {quote(each.text)}": each for each in relations.conditions}
        formulas |= {f"the derived {quote(n)}": each for n, each in relations.formulas.items()}
        for key, formula in formulas.items():
            for name in formula.names:
                if self._survey.vocabularies[places[name]] is not None:
                    raise TolerancesError(
                        f"{key} reads {quote(name)}, which is text; read only numbers"
                    )
                if name in free:
                    raise TolerancesError(
                        f"{key} reads {quote(name)}, of a one-hot group that may change; make "
                        'the group "fixed", or leave the formula out'
                    )
        for name in relations.formulas:
            given, option = self._inputs[places[name]], options.columns[places[name]]
            is_code = given.lookup.encoded and given.kind != "b"
            if given.vocabulary is not None or is_code or given.is_tested:
                raise TolerancesError(
                    f"the derived {quote(name)} is a category to the model, and no number; list "
                    "it under [columns]"
                )
            if option.is_category or option.missing_cost is not None:
                raise TolerancesError(
                    f"{quote(name)} is derived; leave it out of the flags for costs"
                )


def _inputs(survey: Survey, file: OnnxFile) -> list[_Input]:
    count, normalises = len(survey.names), survey.preprocessing.normalises
    typed = () if file.encoder.input_map.levels else file.encoder.input_map.typed
    if typed and normalises:
        raise GuardError(
            "--mean and --std would change the model's integer and text inputs; leave them out"
        )
    kinds = [part.dtype.kind for part in typed for _ in range(part.row_shape[0])] or ["f"] * count
    if [each is not None for each in survey.vocabularies] != [kind == "O" for kind in kinds]:
        raise GuardError("the model's text inputs are not the data's; give a table that has them")
    # What the graph looks up is the normalised value, which says nothing of the data's own.
    is_traced = len(file.encoder.lookups) == count and not normalises
    lookups = file.encoder.lookups if is_traced else (Lookup(),) * count
    return [
        _Input(kind, own, _BOOLEAN if kind == "b" else lookup)
        for kind, own, lookup in zip(kinds, survey.vocabularies, lookups, strict=True)
    ]


def _check_kind(name: str, column: Column, values: Values, kind: str) -> None:
    if column.integer and column.vocabulary is not None:
        raise GuardError(f"--integer names {name}, which is text; give it to --categorical")
    if column.integer and not values.whole:
        remedy = "leave it out of --integer" if kind == "f" else "repair those cells"
        if column.inferred_integer:
            remedy = "it was so in the bundle's data: repair those cells, or give --integer none"
        raise GuardError(f"the column {name} must be whole numbers, but has fractions; {remedy}")
    if kind in "iub" and values.has_missing:
        raise GuardError(
            f"the column {name} has missing values, which the model's integer input cannot hold; "
            "fill them in as your clients do, or remove those rows"
        )


def _check_steps(name: str, option: ColumnOption, column: Column, eps: float | None) -> None:
    """Refuse a file's step that the model cannot take, and its amount that is less than a step."""
    if column.integer and option.integer is False:
        raise TolerancesError(
            f"{option.key}.step allows fractions, and the model takes {name} as whole numbers; "
            "give a whole step, or leave it out"
        )
    step = column.step or float(column.integer)
    each = option.tolerance or Tolerance(option.scale or 0, option.scale or 0)
    for amount, share in ((each.down, each.down_share), (each.up, each.up_share)):
        if not share and 0 < amount * max(eps or 1, 1) < step:
            remedy = "a smaller step" if column.step else f"{{ by = {amount:g}, step = 0 }}"
            raise TolerancesError(
                f"{option.key} is {amount:g}, and {name} moves in steps of {step:g}, so it could "
                f'not change; give {step:g} or more, or "fixed", or {remedy} for fractions'
            )


def _looked_up(column: Column, lookup: Lookup) -> set[float]:
    """The values that the model looks up, as a row holds them."""
    if column.vocabulary is None:
        return lookup.values
    return {place for place, text in enumerate(column.vocabulary) if text in lookup.values}


def _check_answerable(
    name: str, column: Column, lookup: Lookup, unknown: set[float], unknown_texts: Counter[str]
) -> None:
    """Refuse unknown categories and missing values that the model's own encoder fails on."""
    if lookup.closed and unknown:
        raise GuardError(
            f"the column {name} holds {quote(min(unknown_texts or unknown))}, for which the model "
            "has no answer; remove those rows, or export it to ignore unknown categories"
        )
    may_be_missing = column.has_missing or column.missing_cost is not None
    if (
        lookup.closed
        and "" not in lookup.values
        and column.vocabulary is not None
        and may_be_missing
    ):
        raise GuardError(
            f"the model has no answer for a missing value in the column {name}; fill in its empty "
            "cells, and leave it out of --may-be-missing, or give it no may_vanish"
        )


def _check_categories(
    name: str, column: Column, option: ColumnOption, categories: set[float], has_origin: bool
) -> None:
    if has_origin or max(map(abs, categories), default=0) > EXACT_WHOLE_NUMBERS:
        raise GuardError(
            f"the column {name} has codes above {EXACT_WHOLE_NUMBERS:,}, which float32 cannot "
            "tell apart; number them from 0, or export the model with them as text"
        )
    if column.category_cost is not None and len(categories) > _MAX_CATEGORIES:
        remedy = 'make it "fixed"' if option.key else "leave it out, or --freeze it"
        raise GuardError(
            f"{option.key or '--categorical'} names {name}, which has {len(categories):,} values, "
            f"over the limit of {_MAX_CATEGORIES:,}; {remedy}"
        )


def _unknown_texts_alarm(
    name: str, column: Column, unknown: Counter[str], rows: int
) -> Alarm | None:
    """An alarm if the data lacks some of the model's texts, and has others in their place."""
    absent = [
        text for code, text in enumerate(column.vocabulary or ()) if code not in (column.seen or ())
    ]
    plain = {_simplified(text): text for text in absent}
    misspelt = next((text for text in unknown if _simplified(text) in plain), None)
    if misspelt is not None:
        found = (
            f"has {quote(misspelt)}, and the model knows only {quote(plain[_simplified(misspelt)])}"
        )
    elif absent and 2 * unknown.total() > rows:
        commonest = [text for text, _ in unknown.most_common(3)]
        found = (
            f"has texts that the model does not know in most rows, such as {quote(commonest)}, "
            f"and none of its {quote(absent)}"
        )
    else:
        return None
    return Alarm("unknown-texts", f"the column {name} {found}; spell them as the model does")


def _simplified(text: str) -> str:
    """`text` without case, accents, spaces or punctuation."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", text).casefold())) or text
