"""Reading a tolerances file, without a model or data. docs/tables.md shows how to write one.

The file is TOML in UTF-8, of up to 1 MiB, and has no version. Its top-level keys are these:

    default      "fixed", or a tolerance for the number columns that are not listed. Texts, codes
                 and dummies then stay fixed. Without it, a column that is not listed is refused.
    max_changed  The most columns that change at once. A one-hot group counts as one, and a
                 derived column as none.
    constraints  Conditions that every changed row keeps, as in `guard.bundle.formulas`.
    [columns]    A tolerance for each column, pattern or one-hot group.
    [one_hot]    Each group's columns, as a pattern or a list.
    [derived]    A formula for each column that is worked out from others.

A tolerance is an amount, a percent of the row's own value such as "5%", "fixed", "any" for any
category, or a table with these keys:

    by           An amount or a percent, either way.
    up, down     An amount or a percent, one way. A side that is left out is `by`, or else 0.
    at_least     An amount that holds where a percent comes to less.
    min, max     Bounds, which the data must keep too. `min = -inf` lets a column fall below 0.
    step         Changes are multiples of it. With 0, a column of whole numbers takes fractions.
    may_vanish   If true, a value may go missing, and a missing one may appear.
    moves        The only changes of category: lists within which any change is allowed, tables
                 `{ from = ..., to = ... }` for one way, or "any".
    cost         The eps from which `moves` and `may_vanish` count. The default is 1, or eps if
                 that is smaller. With no other key, the column may become any category.

eps multiplies every amount and percent. It scales neither steps, bounds nor `max_changed`.
"""

import difflib
import json
import math
import os
import re
import tomllib
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Self

from calibration.config import TolerancesChoice
from calibration.inputs.column_options import Category, ColumnOption
from guard.bundle.columns import Tolerance
from guard.bundle.formulas import Formula, FormulaError
from guard.errors import GuardError, one_line, quote
from guard.parsing import parse_number

TOP_KEYS = ("default", "max_changed", "constraints", "columns", "one_hot", "derived")
_OF_NUMBERS = ("by", "up", "down", "at_least", "min", "max", "step")
_COLUMN_KEYS = (*_OF_NUMBERS, "may_vanish", "moves", "cost")
_MAX_BYTES = 1 << 20
_MAX_MOVES = 100_000
_LARGEST = 1e30  # Rows are measured in float32.
_AMOUNT = 'give an amount of 0 or more, such as 500, or a percent, such as "5%"'
_MOVES = 'give lists such as [["rent", "parents"]], or [{ from = "rent", to = "owner" }]'


class TolerancesError(GuardError):
    """A mistake in a tolerances file. The caller puts the file's name in front of the message."""


def toml_text(text: str) -> str:
    """A TOML string, in which whatever cannot be printed is escaped."""
    quoted = json.dumps(text, ensure_ascii=False)
    return "".join(c if c.isprintable() else f"\\U{ord(c):08X}" for c in quoted)


def toml_key(name: str) -> str:
    """`name` as a TOML key, in quotes where it needs them."""
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else toml_text(name)


def nearest(word: object, known: Iterable[str], otherwise: str) -> str:
    """A "did you mean" with the `known` word that is closest to `word`, or else `otherwise`."""
    close = difflib.get_close_matches(str(word), list(known), 1)
    return f"did you mean {quote(close[0])}?" if close else otherwise


@dataclass(frozen=True)
class TolerancesFile:
    """The content of a tolerances file, with columns and patterns as the user wrote them."""

    default: ColumnOption | None
    max_changed: int | None
    constraints: list[Formula]
    columns: dict[str, ColumnOption]
    one_hot: dict[str, list[str]]
    derived: dict[str, Formula]

    @classmethod
    def read(cls, given: TolerancesChoice, cost: float) -> Self:
        """Read a path or a mapping. `cost` is the default cost of `moves` and `may_vanish`."""
        content = given if isinstance(given, Mapping) else _load(given)
        _check_keys("", content, TOP_KEYS)
        default = _option("default", content["default"], cost) if "default" in content else None
        if default is not None and default.is_category:
            raise TolerancesError('default is for numbers; give "fixed", an amount or a percent')
        most = content.get("max_changed")
        is_count = isinstance(most, Integral) and not isinstance(most, bool) and int(most) > 0
        if most is not None and not is_count:
            raise TolerancesError(f"max_changed is {quote(most)}; give a whole number, 1 or more")
        strings = _strings("constraints", content.get("constraints", []), '["amount <= price"]')
        return cls(
            default,
            most and int(most),
            [_formula(f"the constraint {quote(t)}", t, Formula.of_condition) for t in strings],
            {n: _option(key, v, cost) for key, n, v in _entries("columns", content)},
            {n: _strings(key, v, '"job_*"') for key, n, v in _entries("one_hot", content)},
            {n: _formula(key, v, Formula.of_number) for key, n, v in _entries("derived", content)},
        )


def _load(given: object) -> Mapping[str, Any]:
    if not isinstance(given, str | os.PathLike):
        raise TolerancesError(
            f"it is {quote(given)}; give a file's path, or a mapping of its content"
        )
    try:
        with Path(given).open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise TolerancesError("it is larger than 1 MiB; check the path, or use patterns")
        return tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise TolerancesError(
            f"it cannot be read ({error.strerror}); check the path, or write a first one with "
            "`guard tolerances DATA -o FILE`"
        ) from error
    except UnicodeError as error:
        raise TolerancesError("it is not UTF-8 text; save it as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise TolerancesError(
            f"it is not TOML: {one_line(error)[:200]}; mend that, and put words, percents, "
            'patterns and names with spaces in straight quotes, as in "net income" = "5%"'
        ) from error


def _check_keys(path: str, table: Mapping[Any, Any], known: Collection[str]) -> None:
    for key in (key for key in table if key not in known):
        remedy = f"the keys are {', '.join(known)}" + ", and columns go under [columns]" * (
            not path
        )
        raise TolerancesError(
            f"{path}{toml_key(str(key))} is no key; {nearest(key, known, remedy)}"
        )


def _entries(section: str, content: Mapping[str, Any]) -> list[tuple[str, str, Any]]:
    """Each entry's whole key, its name and its value."""
    if not isinstance(table := content.get(section, {}), Mapping):
        raise TolerancesError(
            f"{section} is {quote(table)}; write [{section}], with its keys below it"
        )
    return [(f"{section}.{toml_key(str(name))}", str(name), each) for name, each in table.items()]


def _strings(key: str, value: object, example: str) -> list[str]:
    strings = list(value) if isinstance(value, list | tuple) else [value]
    if not all(isinstance(each, str) for each in strings):
        raise TolerancesError(
            f"{key} is {quote(value)}; give text or a list of it, such as {example}"
        )
    return list(map(str, strings))


def _formula(key: str, text: object, parse: Callable[[str], Formula]) -> Formula:
    if not isinstance(text, str):
        raise TolerancesError(f'{key} is {quote(text)}; give a formula in quotes, as in "a / b"')
    try:
        formula = parse(text)
    except FormulaError as error:
        raise TolerancesError(f"{key} {error}") from error
    if "#" in re.sub("`[^`]+`", "", text):
        raise TolerancesError(f"{key} holds a #; put backticks around a name that has one")
    return formula


def _option(key: str, value: object, cost: float) -> ColumnOption:
    if isinstance(value, Mapping):
        return _of_table(key, value, cost)
    if isinstance(value, str) and value in ("any", "fixed"):
        return _of_table(key, {"moves": "any"} if value == "any" else {"by": 0}, cost)
    amount, share = _amount(key, value, f'{_AMOUNT}, or "fixed" or "any"')
    return _moving(key, Tolerance(amount, amount, share, share))


def _of_table(key: str, table: Mapping[str, Any], cost: float) -> ColumnOption:
    _check_keys(f"{key}.", table, _COLUMN_KEYS)
    if not isinstance(may_vanish := table.get("may_vanish", False), bool):
        raise TolerancesError(f"{key}.may_vanish is {quote(may_vanish)}; give true or false")
    numeric = [name for name in _OF_NUMBERS if name in table]
    is_category = "moves" in table or ("cost" in table and not (numeric or may_vanish))
    if "cost" in table:
        if not (is_category or may_vanish):
            raise TolerancesError(f"{key}.cost is for moves and may_vanish; leave it out")
        if not (cost := _size(f"{key}.cost", table["cost"], "give a number above 0")):
            raise TolerancesError(f"{key}.cost is 0; give a number above 0")
    if is_category and numeric:
        raise TolerancesError(
            f"{key} has moves, which are for categories, and {numeric[0]}, which is for numbers; "
            "leave one out"
        )
    if is_category:
        moves = _moves(f"{key}.moves", table.get("moves", "any"))
        option = ColumnOption(0.0, is_category=True, category_cost=cost, moves=moves, key=key)
    elif may_vanish or table.keys() & {"by", "up", "down"}:
        option = _with_range(_moving(key, _tolerance(key, table)), table)
    else:
        raise TolerancesError(f"{key} does not say how far it may be off; add by, up or down")
    return replace(option, missing_cost=cost if may_vanish else None)


def _moving(key: str, tolerance: Tolerance) -> ColumnOption:
    """The option for `tolerance`, which is a plain scale if it is one amount either way."""
    if tolerance == Tolerance(tolerance.up, tolerance.up):
        return ColumnOption(float(tolerance.up), key=key)
    return ColumnOption(tolerance=tolerance, key=key)


def _tolerance(key: str, table: Mapping[str, Any]) -> Tolerance:
    given = {
        n: _amount(f"{key}.{n}", table[n], _AMOUNT) for n in ("by", "down", "up") if n in table
    }
    (down, down_share), (up, up_share) = (
        given.get(side, given.get("by", (0.0, 0.0))) for side in ("down", "up")
    )
    if "at_least" in table:
        if not (down_share or up_share):
            raise TolerancesError(
                f"{key}.at_least is a floor under a percent; give one, or leave it out"
            )
        floor = _size(f"{key}.at_least", table["at_least"], "give an amount of 0 or more")
        down, up = floor if down_share else down, floor if up_share else up
    return Tolerance(down, up, down_share, up_share)


def _with_range(option: ColumnOption, table: Mapping[str, Any]) -> ColumnOption:
    key = option.key
    low, high = (
        _number(f"{key}.{side}", table[side], "give a number", open_end) if side in table else None
        for side, open_end in (("min", -math.inf), ("max", math.inf))
    )
    if low is not None and high is not None and low > high:
        raise TolerancesError(f"{key} has min {low:g} above max {high:g}; exchange them")
    option = replace(option, low=low, high=high)
    if "step" not in table:
        return option
    step = _size(f"{key}.step", table["step"], "give a number above 0, or 0 for any fraction")
    return replace(option, step=step or None, integer=None if step and not step % 1 else False)


def _amount(key: str, value: object, remedy: str) -> tuple[float, float]:
    """An amount and a share of the row's own value, of which one is 0."""
    if isinstance(value, str) and value.strip().endswith("%"):
        percent = parse_number(value.strip()[:-1].strip())
        if percent is not None and 0 <= percent < _LARGEST:
            return 0.0, float(f"{percent / 100:.15g}")
    return _size(key, value, remedy), 0.0


def _size(key: str, value: object, remedy: str) -> float:
    if (number := _number(key, value, remedy)) < 0 or 0 < number < 1 / _LARGEST:
        raise TolerancesError(f"{key} is {number:g}; {remedy}")
    return number


def _number(key: str, value: Any, remedy: str, open_end: float | None = None) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or not (abs(value) < _LARGEST or value == open_end):
        raise TolerancesError(f"{key} is {quote(value)}; {remedy}")
    return float(value)


def _moves(key: str, given: object) -> tuple[tuple[Category, Category], ...] | None:
    """The allowed changes of category as (from, to) pairs, or None if all are allowed."""
    if isinstance(given, str) and given == "any":
        return None
    pairs: list[tuple[Category, Category]] = []
    for each in given if isinstance(given, list | tuple) else [given]:
        if isinstance(each, Mapping):
            _check_keys(f"{key}.", each, ("from", "to"))
            starts, ends = (_categories(key, each.get(side, [])) for side in ("from", "to"))
        else:
            starts = ends = _categories(key, each)
        if len(pairs) + len(starts) * len(ends) > _MAX_MOVES:
            raise TolerancesError(f'{key} has over {_MAX_MOVES:,} pairs; list fewer, or give "any"')
        if not (own := [(start, end) for start in starts for end in ends if start != end]):
            raise TolerancesError(f"{key} holds {quote(each)}, which is no move; {_MOVES}")
        pairs += own
    if not pairs:
        raise TolerancesError(f'{key} is empty; {_MOVES}, or write "fixed"')
    return tuple(dict.fromkeys(pairs))


def _categories(key: str, given: object) -> list[Category]:
    listed = given if isinstance(given, list | tuple) else [given]
    return [each if isinstance(each, str) else _number(key, each, _MOVES) for each in listed]
