"""What ties a table's columns together: one-hot groups, formulas, and a limit on changes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from guard.bundle.formulas import Formula


@dataclass(frozen=True)
class OneHot:
    """Columns of 0 and 1 that together are one category. A change of it counts as one column's.

    Its categories are numbered as its columns are. The one that has no column comes last.
    """

    name: str
    columns: tuple[str, ...]
    may_be_empty: bool = False  # All may be 0, as where the first category was dropped.
    cost: float | None = None  # The size of a change of category. None forbids it.
    moves: tuple[tuple[int, int], ...] | None = None  # From and to. None allows any.

    @property
    def labels(self) -> tuple[str, ...]:
        """The name of each category, which is its column's without the group's name in front."""
        starts = [f"{self.name}{mark}" for mark in "_=.:- "]
        start = next((s for s in starts if all(c.startswith(s) for c in self.columns)), "")
        labels = tuple(column.removeprefix(start) or column for column in self.columns)
        return labels + ("other",) * self.may_be_empty


@dataclass(frozen=True)
class Relations:
    """The relations among a table's columns, which go by their `Preprocessing.feature_name`."""

    max_changed: int | None = None  # Derived columns do not count.
    constraints: tuple[str, ...] = ()  # One that reads a missing value holds.
    derived: tuple[tuple[str, str], ...] = ()  # Each name and formula, after those that it reads.
    one_hot: tuple[OneHot, ...] = ()

    def __getstate__(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @cached_property
    def conditions(self) -> list[Formula]:
        return list(map(Formula.of_condition, self.constraints))

    @cached_property
    def formulas(self) -> dict[str, Formula]:
        return {name: Formula.of_number(text) for name, text in self.derived}

    @property
    def has_formulas(self) -> bool:
        return bool(self.constraints or self.derived)

    @property
    def couples_changes(self) -> bool:
        """Whether the changes that one column may make depend on another's."""
        moves = any(group.cost is not None for group in self.one_hot)
        return moves or self.has_formulas or self.max_changed is not None

    def check(self, names: Sequence[str]) -> None:
        """Raise `ValueError` unless these can be relations among columns with those names."""
        read = {n for each in (*self.conditions, *self.formulas.values()) for n in each.names}
        grouped = [name for group in self.one_hot for name in group.columns]
        if not set(names).issuperset([*read, *grouped, *self.formulas]):
            raise ValueError("the relations name a column that a row does not have")
        if self.max_changed is not None and self.max_changed < 1:
            raise ValueError("max_changed is below 1")
