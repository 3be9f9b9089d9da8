"""Matching the names and patterns of a tolerances file to a model's columns.

Case and punctuation in a name count only to tell two columns apart, and an array's columns go by
their numbers from 0. A column's own name overrides any pattern. A pattern that matches nothing is
refused, and so are two that disagree on a column. Codes and dummies take an amount only by their
own name. `calibration.inputs.tolerances_file` describes the file.
"""

import fnmatch
import graphlib
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from calibration.config import TolerancesChoice
from calibration.inputs.column_options import Category, ColumnOption, ColumnOptions
from calibration.inputs.relations import with_names
from calibration.inputs.scales import feature_place
from calibration.inputs.survey import Survey
from calibration.inputs.tolerances_file import (
    TOP_KEYS,
    TolerancesError,
    TolerancesFile,
    nearest,
    toml_key,
)
from guard.bundle.formulas import Formula, FormulaError
from guard.bundle.relations import OneHot, Relations
from guard.errors import GuardError, printable, quote
from guard.parsing import parse_number
from guard.rows.table import find_columns

_FIXED = ColumnOption(0.0)


def read_tolerances(
    given: TolerancesChoice, survey: Survey, codes: Collection[int], eps: float | None
) -> ColumnOptions:
    """The options that a file states. `codes` are the columns that the model takes as codes."""
    title = printable(given) if isinstance(given, str | os.PathLike) else "tolerances"
    try:
        file = TolerancesFile.read(given, min(1.0, eps or 1.0))
        return replace(_Matching(file, survey, codes).options(), file=title)
    except TolerancesError as error:
        raise GuardError(f"{title}: {error}") from error


def category_number(key: str, category: Category, known: Mapping[Category, float]) -> float:
    """The number of a category that a move names. 12 and "12" are the same."""
    other = parse_number(category) if isinstance(category, str) else f"{category:.15g}"
    for spelt in (each for each in (category, other) if each is not None and each in known):
        return known[spelt]
    names = [each if isinstance(each, str) else f"{each:.15g}" for each in known]
    shown = category if isinstance(category, str) else other
    remedy = nearest(shown, names, f"give one of {quote(names)}")
    raise TolerancesError(
        f"{key}.moves names {quote(shown)}, which is none of its categories; {remedy}"
    )


def _is_a_number(option: ColumnOption) -> bool:
    return bool(option.scale or option.tolerance)


def _changes(option: ColumnOption) -> bool:
    return _is_a_number(option) or option.is_category or option.missing_cost is not None


class _Matching:
    """A file's names and patterns, matched to the columns of the data."""

    def __init__(self, file: TolerancesFile, survey: Survey, codes: Collection[int]) -> None:
        self._file, self._survey, self._codes = file, survey, codes
        self._names = survey.names
        self._left_fixed: list[str] = []

    def options(self) -> ColumnOptions:
        derived = self._derived()
        declared = self._declared_groups(derived)
        taken = {*derived, *(name for group in declared for name in group.columns)}
        found = [
            group
            for group in self._survey.groups
            if taken.isdisjoint(group.columns) and group.name not in self._file.one_hot
        ]
        of_groups, exact, matched = self._entries([*declared, *found], derived)
        found = [
            group
            for group in found
            if group.name in of_groups
            or not any(_changes(exact.get(name, _FIXED)) for name in group.columns)
        ]
        groups = [self._group(g, of_groups.get(g.name), exact, matched) for g in declared + found]
        groups.sort(key=lambda group: self._survey.places[group.columns[0]])
        governed = {*derived, *(name for group in groups for name in group.columns)}
        self._check_listed([n for n in self._names if n not in governed], {*exact, *matched})
        columns = tuple(
            _FIXED if name in governed else self._column(place, exact, matched)
            for place, name in enumerate(self._names)
        )
        constraints = [
            self._formula(f"the constraint {quote(each.text)}", each, Formula.of_condition).text
            for each in self._file.constraints
        ]
        relations = Relations(
            self._file.max_changed,
            tuple(dict.fromkeys(constraints)),
            tuple((name, formula.text) for name, formula in derived.items()),
            tuple(groups),
        )
        warning = (
            f"The columns {quote(self._left_fixed)} hold only 0 and 1, so an amount by a pattern "
            'leaves them fixed: give each by its own name, or "any", if it may change.'
        )
        return ColumnOptions(columns, relations, warnings=(warning,) * bool(self._left_fixed))

    # Names

    def _name(self, key: str, written: str, others: Collection[str] = ()) -> str:
        """The model's name for the column that the file calls `written`."""
        try:
            return self._names[feature_place(key, self._survey.preprocessing, written)]
        except GuardError as error:
            known = [*self._names, *others]
            remedy = nearest(written, known, f"give one of {quote(known)}")
            if written in TOP_KEYS:
                remedy = "move that line above the first [table]"
            elif any(name.startswith(f"{written}.") for name in known):
                remedy = "put a name that has a point in quotes"
            raise TolerancesError(
                f"{key} names {quote(written)}, and the model takes no such column; {remedy}"
            ) from error

    def _matches(self, written: str) -> list[str]:
        """The columns that a pattern stands for. A column's own name is no pattern."""
        if written in self._survey.places or not re.search(r"[*?\[]", written):
            return []
        loose = re.sub(r"[^\w*?]", "_", written).casefold() if "[" not in written else ""
        return [name for name in self._names if fnmatch.fnmatchcase(name, written)] or [
            name
            for name in self._names
            if fnmatch.fnmatchcase(re.sub(r"\W", "_", name).casefold(), loose)
        ]

    def _formula(self, key: str, formula: Formula, parse: Callable[[str], Formula]) -> Formula:
        """`formula`, with its columns spelt as the model spells them."""
        names = {written: self._name(key, written) for written in formula.names}
        with suppress(FormulaError):
            spelt = parse(with_names(formula.text, names))
            if set(spelt.names) == set(names.values()):
                return spelt
        raise TolerancesError(f"{key} cannot be stored; spell its columns as the model does")

    # Relations

    def _derived(self) -> dict[str, Formula]:
        """Each derived column's formula, after the formulas of the columns that it reads."""
        formulas: dict[str, Formula] = {}
        for written, formula in self._file.derived.items():
            key = f"derived.{toml_key(written)}"
            if (name := self._name(key, written)) in formulas:
                raise TolerancesError(f"{key} is a second formula for {quote(name)}; leave one out")
            formulas[name] = self._formula(key, formula, Formula.of_number)
        reads = {name: [n for n in each.names if n in formulas] for name, each in formulas.items()}
        try:
            return {
                name: formulas[name] for name in graphlib.TopologicalSorter(reads).static_order()
            }
        except graphlib.CycleError as error:
            cycle = " reads ".join(map(quote, reversed(error.args[1])))
            raise TolerancesError(
                f"derived has a cycle, in which {cycle}; move one of them to [columns]"
            ) from error

    def _declared_groups(self, derived: Collection[str]) -> list[OneHot]:
        """The groups under [one_hot]. An empty list there says that those dummies are no group."""
        members: dict[str, list[str]] = {}
        taken = set(derived)
        for name, listed in self._file.one_hot.items():
            key = f"one_hot.{toml_key(name)}"
            found = [n for each in listed for n in self._matches(each) or [self._name(key, each)]]
            if not (columns := list(dict.fromkeys(found))):
                continue
            if name in self._survey.places:
                raise TolerancesError(f"{key} has the name of a column; give the group another")
            for column in columns:
                place = self._survey.places[column]
                if column in taken or self._survey.vocabularies[place] is not None:
                    raise TolerancesError(
                        f"{key} holds {quote(column)}, which is text, derived or in another "
                        "group; list only the group's own columns of 0 and 1"
                    )
            taken.update(columns)
            members[name] = columns
        ones = self._survey.ones([[self._survey.places[n] for n in c] for c in members.values()])
        return [
            OneHot(name, tuple(columns), may_be_empty=not fewest)
            for (name, columns), (fewest, _) in zip(members.items(), ones, strict=True)
        ]

    def _group(
        self,
        group: OneHot,
        option: ColumnOption | None,
        exact: Mapping[str, ColumnOption],
        matched: Mapping[str, ColumnOption],
    ) -> OneHot:
        """A group with the changes that its own name allows, or else a pattern over all of it."""
        remedy = f'write {toml_key(group.name)} = "any" or "fixed", or list its moves'
        if option is None:
            self._check_listed(group.columns, {*exact, *matched}, group.name)
            self._left_fixed += [n for n in group.columns if _is_a_number(matched.get(n, _FIXED))]
            own = [matched.get(name, _FIXED) for name in group.columns]
            own = [_FIXED if _is_a_number(each) else each for each in own]
            option = max(own, key=_changes)
            if _changes(option) and set(own) != {option}:
                raise TolerancesError(
                    f"{option.key} covers only a part of the one-hot group {quote(group.name)}; "
                    + remedy
                )
        for each in (exact[name] for name in group.columns if name in exact):
            if _changes(each) or _changes(option):
                raise TolerancesError(
                    f"{each.key} is a column of the one-hot group {quote(group.name)}, which "
                    f"changes only as a whole; leave it out, and {remedy}"
                )
        if _is_a_number(option) or option.missing_cost is not None:
            raise TolerancesError(f"{option.key} is a one-hot group, and no number; {remedy}")
        if option.is_category and len(group.labels) < 2:
            raise TolerancesError(f"{option.key} has only one category; list all of its columns")
        known: dict[Category, float] = {
            label: number
            for labels in (group.labels, group.columns)
            for number, label in reversed(list(enumerate(labels)))
        }
        pairs = [
            [int(category_number(option.key, end, known)) for end in move]
            for move in option.moves or ()
        ]
        moves = tuple(sorted({(start, end) for start, end in pairs}))
        return replace(group, cost=option.category_cost, moves=moves or None)

    # Columns

    def _entries(
        self, groups: Sequence[OneHot], derived: Collection[str]
    ) -> tuple[dict[str, ColumnOption], dict[str, ColumnOption], dict[str, ColumnOption]]:
        """The options of groups, of columns that are named, and of those that a pattern matches."""
        group_names = [group.name for group in groups]
        of_groups: dict[str, ColumnOption] = {}
        exact: dict[str, ColumnOption] = {}
        patterns = []
        for written, option in self._file.columns.items():
            if written not in group_names and (names := self._matches(written)):
                patterns.append((names, option))
                continue
            entries, name = exact, self._column_or_group(option.key, written, group_names)
            if name in group_names:
                entries = of_groups
            if name in derived:
                raise TolerancesError(
                    f"{option.key} is derived, and follows its parts; leave it out"
                )
            if name in entries:
                raise TolerancesError(
                    f"{entries[name].key} and {option.key} are one; leave one out"
                )
            entries[name] = option
        listed = {*exact, *derived, *(n for g in groups if g.name in of_groups for n in g.columns)}
        matched: dict[str, ColumnOption] = {}
        for names, option in patterns:
            for name in (name for name in names if name not in listed):
                if matched.setdefault(name, option) != option:
                    raise TolerancesError(
                        f"{matched[name].key} and {option.key} disagree on {quote(name)}; list "
                        "that column by its own name, or narrow one of the patterns"
                    )
        return of_groups, exact, matched

    def _column_or_group(self, key: str, written: str, groups: Sequence[str]) -> str:
        if written in groups:
            return written
        try:
            return self._name(key, written, groups)
        except TolerancesError as error:
            with suppress(GuardError):
                return groups[find_columns([written], groups)[0]]
            if not re.search("[*?]", written):
                raise
            raise TolerancesError(
                f"{key} matches no column; mend or remove it: the model takes {quote(self._names)}"
            ) from error

    def _check_listed(
        self, names: Sequence[str], listed: Collection[str], group: str | None = None
    ) -> None:
        left = [name for name in names if name not in listed]
        if left and self._file.default is None:
            what = f"the one-hot group {quote(group)}" if group else quote(left)
            raise TolerancesError(
                f"columns does not list {what}; say how far each may be off, or put "
                'default = "fixed" on the first line'
            )

    def _column(
        self, place: int, exact: Mapping[str, ColumnOption], matched: Mapping[str, ColumnOption]
    ) -> ColumnOption:
        """The option for the column at `place`: by its name, by a pattern, or else the default."""
        name, survey = self._names[place], self._survey
        is_dummy = survey.has_defaults and survey.is_dummy(place)
        is_text = survey.vocabularies[place] is not None
        is_category = is_text or (place in self._codes and not is_dummy)
        if name not in exact and name not in matched:
            return _FIXED if is_category or is_dummy else self._file.default or _FIXED
        option = exact.get(name) or matched[name]
        if not _is_a_number(option):
            return option
        if is_text or (is_category and name not in exact):
            raise TolerancesError(
                f"{option.key} gives an amount to {quote(name)}, which the model takes as "
                f'{"text" if is_text else "codes of categories"}; write "any" or "fixed" for it, '
                "or list its moves"
            )
        self._left_fixed += [name] * (is_dummy and name not in exact)
        return replace(option, is_named=name in exact)
