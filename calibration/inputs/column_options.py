"""The options for a table's columns, as a bundle, the flags or a tolerances file states them.

All three sources give a `ColumnOptions`, which `calibration.inputs.columns` compiles to the stored
threat model. So the flags and a file that state the same amounts give the same bundle.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeAlias

from calibration.config import Costs, ProblemSettings, Range
from calibration.data.reading import names_in
from calibration.inputs.relations import renamed
from calibration.inputs.scales import bounds_of, feature_place, scales_of
from calibration.inputs.survey import Survey
from guard.bundle.columns import Column, Tolerance
from guard.bundle.preprocessing import Preprocessing
from guard.bundle.relations import OneHot, Relations
from guard.errors import GuardError, printable, quote

Category: TypeAlias = str | float  # As the user spells it.


@dataclass(frozen=True)
class ColumnOption:
    """The options for one column. Where a field is None, the defaults decide."""

    scale: float | None = None
    tolerance: Tolerance | None = None
    frozen: bool = False
    low: float | None = None  # A side that was opened is infinite.
    high: float | None = None
    integer: bool | None = None
    step: float | None = None
    is_category: bool = False
    category_cost: float | None = None
    missing_cost: float | None = None
    moves: tuple[tuple[Category, Category], ...] | None = None
    is_named: bool = False  # The user named this very column to move as a number.
    inferred_integer: bool = False  # A default made it whole numbers, here or in a bundle.
    inferred_minimum: bool = False
    key: str = field(default="", compare=False)  # What errors call it, if a file gives it.


@dataclass(frozen=True)
class ColumnOptions:
    """A threat model as it was stated, before it is checked against the model and the data."""

    columns: tuple[ColumnOption, ...]
    relations: Relations = Relations()  # noqa: RUF009 (it is frozen)
    is_inherited: bool = False  # From a bundle or a capture, so no default alters it.
    auto_integer: bool = False
    file: str | None = None  # What errors call the tolerances file.
    warnings: tuple[str, ...] = ()

    @classmethod
    def of_data(cls, survey: Survey) -> Self:
        """The default options, with the one-hot groups that the data shows."""
        return cls((ColumnOption(),) * len(survey.names), Relations(one_hot=tuple(survey.groups)))

    @classmethod
    def unstated(cls, count: int) -> Self:
        """The threat model of a bundle that says nothing of single columns."""
        return cls((ColumnOption(),) * count, is_inherited=True)

    @classmethod
    def of_bundle(cls, old: Preprocessing, order: Sequence[int], names: Sequence[str]) -> Self:
        """The options of a stored threat model, in which `names[n]` had the place `order[n]`."""
        new_names = dict(zip(map(old.feature_name, order), names, strict=True))
        relations = renamed(old.relations or Relations(), new_names)
        return cls(tuple(_stored(old, place) for place in order), relations, is_inherited=True)

    def with_flags(self, settings: ProblemSettings, survey: Survey, eps: float | None) -> Self:
        """These options, with each column flag that is given in place of the inherited value."""
        flags = _Flags(self, survey, eps)
        flags.scale(settings)
        flags.bounds(settings)
        flags.integer(settings.integer)
        flags.costs(settings)
        return replace(
            self,
            columns=tuple(flags.columns),
            relations=replace(self.relations, one_hot=flags.intact_groups()),
            auto_integer="auto" in settings.integer,
        )


def _stored(old: Preprocessing, place: int) -> ColumnOption:
    """The options that a bundle stores for the column at `place`."""
    column = old.table[place] if old.table else Column()
    scale = old.scale[place] if old.scale else None
    low, high = old.feature_bounds[place] if old.feature_bounds else (None, None)
    spelt = float if column.vocabulary is None else column.text
    return ColumnOption(
        scale=scale,
        tolerance=column.tolerance,
        frozen=scale == 0 and column.category_cost is None and column.missing_cost is None,
        low=low,
        high=high,
        integer=column.integer or None,
        step=column.step,
        is_category=column.seen is not None and column.vocabulary is None,
        category_cost=column.category_cost,
        missing_cost=column.missing_cost,
        moves=column.moves and tuple((spelt(start), spelt(end)) for start, end in column.moves),
        inferred_integer=column.inferred_integer,
        inferred_minimum=column.inferred_minimum,
    )


class _Flags:
    """Applies the six flags for columns on top of some options, which it keeps in `columns`."""

    def __init__(self, options: ColumnOptions, survey: Survey, eps: float | None) -> None:
        self.columns = list(options.columns)
        self._groups = {group.name: group for group in options.relations.one_hot}
        self._is_inherited, self._survey, self._eps = options.is_inherited, survey, eps

    def scale(self, settings: ProblemSettings) -> None:
        if settings.scale is None:
            return
        survey, by_name = self._survey, isinstance(settings.scale, Mapping)
        named = self._places("--scale", settings.scale) if by_name else []
        scales = scales_of(survey.preprocessing, survey.dataset, settings.scale)
        for place, scale in enumerate(scales):
            self._set([place], scale=scale, tolerance=None, is_named=scale > 0 and place in named)

    def bounds(self, settings: ProblemSettings) -> None:
        if settings.feature_bounds is None:
            return
        ranges: list[Range | None] = bounds_of(self._survey.preprocessing, settings.feature_bounds)
        for place, sides in enumerate(ranges):
            if sides is not None or not self.columns[place].inferred_minimum:
                low, high = sides or (None, None)
                self._set([place], low=low, high=high, inferred_minimum=False)

    def integer(self, names: tuple[str, ...]) -> None:
        everywhere = range(len(self.columns))
        if "none" in names:
            self._set(everywhere, integer=False, inferred_integer=False)
        elif names:
            self._set((n for n in everywhere if not self.columns[n].inferred_integer), integer=None)
        named = self._places("--integer", (name for name in names if name not in ("auto", "none")))
        self._set(named, integer=True, inferred_integer=False, is_named=True)

    def costs(self, settings: ProblemSettings) -> None:
        """Apply --categorical, --may-be-missing and --freeze.

        The first two unfreeze a column that a bundle had frozen, and --freeze overrides both.
        """
        everywhere = range(len(self.columns))
        frozen = self._places("--freeze", (n for n in settings.freeze if n not in self._groups))
        if settings.freeze:
            self._set(everywhere, frozen=False)
        if settings.categorical:
            self._set(everywhere, category_cost=None, moves=None)
            self._fix(self._groups)
        if settings.may_be_missing:
            self._set(everywhere, missing_cost=None)
        for name, cost in _named_costs(settings.categorical):
            if name in self._groups:
                cost = self._cost("--categorical", name, cost, name in settings.freeze)
                self._groups[name] = replace(self._groups[name], cost=cost)
            else:
                (place,) = self._places("--categorical", [name])
                cost = self._cost("--categorical", name, cost, place in frozen)
                self._set([place], is_category=True, category_cost=cost, frozen=False)
        for name, cost in _named_costs(settings.may_be_missing):
            (place,) = self._places("--may-be-missing", [name])
            cost = self._cost("--may-be-missing", name, cost, place in frozen)
            self._set([place], missing_cost=cost, frozen=False)
        self._set(frozen, frozen=True, is_named=False)
        self._fix(name for name in settings.freeze if name in self._groups)
        for name, group in self._groups.items():
            if group.cost is not None and not set(self._members(group)).isdisjoint(frozen):
                raise GuardError(
                    f"--freeze names a column of the one-hot group {quote(name)}, which may "
                    "change; freeze the group by its name, or list its moves with --tolerances"
                )

    def intact_groups(self) -> tuple[OneHot, ...]:
        """The one-hot groups in which no flag lets a column change by itself.

        The columns of any other group become plain dummies.
        """

        def changes_alone(column: ColumnOption) -> bool:
            has_cost = (column.category_cost, column.missing_cost) != (None, None)
            return not column.frozen and (has_cost or (column.is_named and not self._is_inherited))

        groups = self._groups.values()
        return tuple(
            g for g in groups if not any(changes_alone(self.columns[n]) for n in self._members(g))
        )

    def _members(self, group: OneHot) -> list[int]:
        return [self._survey.places[name] for name in group.columns]

    def _fix(self, groups: Iterable[str]) -> None:
        self._groups |= {n: replace(self._groups[n], cost=None, moves=None) for n in groups}

    def _set(self, places: Iterable[int], **changes: Any) -> None:
        for place in places:
            self.columns[place] = replace(self.columns[place], **changes)

    def _places(self, flag: str, names: Iterable[Any]) -> list[int]:
        return [feature_place(flag, self._survey.preprocessing, name) for name in names]

    def _cost(self, flag: str, name: str, cost: float | None, is_frozen: bool) -> float:
        """The checked cost of a change. The default is 1, which is refused if eps is below it."""
        if cost is None and self._eps is not None and self._eps < 1 and not is_frozen:
            raise GuardError(
                f"{flag} gives {quote(name)} no cost, and the usual 1 counts only from --eps 1 on; "
                f"give {printable(name)}=COST: a cost up to eps counts, and a higher one does not"
            )
        if cost is not None and not 0 < cost < math.inf:
            raise GuardError(f"{flag} gives {quote(name)} the cost {cost:g}; give one above 0")
        return float(cost or 1)


def _named_costs(given: Costs | None) -> Iterable[tuple[str, float | None]]:
    return (given if isinstance(given, Mapping) else dict.fromkeys(names_in(given))).items()
