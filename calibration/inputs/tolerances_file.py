"""Reading a tolerances file, without a model or data. docs/tolerances.md describes its keys."""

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


class KeyProblem(GuardError):
    """A mistake at one key. Whoever reads the file puts its name in front."""


def toml_text(text: str) -> str:
    """A TOML string, in which whatever cannot be printed is escaped."""
    quoted = json.dumps(text, ensure_ascii=False)
    return "".join(c if c.isprintable() else f"\\U{ord(c):08X}" for c in quoted)


def toml_key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else toml_text(name)


def nearest(word: object, known: Iterable[str], otherwise: str) -> str:
    """The remedy for a word that is not known."""
    close = difflib.get_close_matches(str(word), list(known), 1)
    return f"did you mean {quote(close[0])}?" if close else otherwise


@dataclass(frozen=True)
class TolerancesFile:
    """Its content, with columns and patterns as the user wrote them."""

    default: ColumnOption | None
    max_changed: int | None
    constraints: list[Formula]
    columns: dict[str, ColumnOption]
    one_hot: dict[str, list[str]]
    derived: dict[str, Formula]

    @classmethod
    def read(cls, given: TolerancesChoice, cost: float) -> Self:
        """`cost` is that of a change of category, or of a gap, where the file gives none."""
        content = given if isinstance(given, Mapping) else _load(given)
        _check_keys("", content, TOP_KEYS)
        default = _option("default", content["default"], cost) if "default" in content else None
        if default is not None and default.is_category:
            raise KeyProblem('default is for numbers; give "fixed", an amount or a percent')
        most = content.get("max_changed")
        is_count = isinstance(most, Integral) and not isinstance(most, bool) and int(most) > 0
        if most is not None and not is_count:
            raise KeyProblem(f"max_changed is {quote(most)}; give a whole number, 1 or more")
        texts = _texts("constraints", content.get("constraints", []), '["amount <= price"]')
        return cls(
            default,
            most and int(most),
            [_formula(f"the constraint {quote(t)}", t, Formula.of_condition) for t in texts],
            {n: _option(key, v, cost) for key, n, v in _entries("columns", content)},
            {n: _texts(key, v, '"job_*"') for key, n, v in _entries("one_hot", content)},
            {n: _formula(key, v, Formula.of_number) for key, n, v in _entries("derived", content)},
        )


def _load(given: object) -> Mapping[str, Any]:
    if not isinstance(given, str | os.PathLike):
        raise KeyProblem(f"it is {quote(given)}; give a file's path, or a mapping of its content")
    try:
        with Path(given).open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise KeyProblem("it is larger than 1 MiB; check the path, or use patterns")
        return tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise KeyProblem(
            f"it cannot be read ({error.strerror}); check the path, or write a first one with "
            "`guard tolerances DATA -o FILE`"
        ) from error
    except UnicodeError as error:
        raise KeyProblem("it is not UTF-8 text; save it as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise KeyProblem(
            f"it is not TOML: {one_line(error)[:200]}; mend that, and put words, percents, "
            'patterns and names with spaces in straight quotes, as in "net income" = "5%"'
        ) from error


def _check_keys(path: str, table: Mapping[Any, Any], known: Collection[str]) -> None:
    for key in (key for key in table if key not in known):
        remedy = f"the keys are {', '.join(known)}" + ", and columns go under [columns]" * (
            not path
        )
        raise KeyProblem(f"{path}{toml_key(str(key))} is no key; {nearest(key, known, remedy)}")


def _entries(section: str, content: Mapping[str, Any]) -> list[tuple[str, str, Any]]:
    """Each entry's whole key, its name and its value."""
    if not isinstance(table := content.get(section, {}), Mapping):
        raise KeyProblem(f"{section} is {quote(table)}; write [{section}], with its keys below it")
    return [(f"{section}.{toml_key(str(name))}", str(name), each) for name, each in table.items()]


def _texts(key: str, value: object, example: str) -> list[str]:
    texts = list(value) if isinstance(value, list | tuple) else [value]
    if not all(isinstance(each, str) for each in texts):
        raise KeyProblem(f"{key} is {quote(value)}; give text or a list of it, such as {example}")
    return list(map(str, texts))


def _formula(key: str, text: object, parse: Callable[[str], Formula]) -> Formula:
    if not isinstance(text, str):
        raise KeyProblem(f'{key} is {quote(text)}; give a formula in quotes, as in "a / b"')
    try:
        formula = parse(text)
    except FormulaError as error:
        raise KeyProblem(f"{key} {error}") from error
    if "#" in re.sub("`[^`]+`", "", text):
        raise KeyProblem(f"{key} holds a #; put backticks around a name that has one")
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
        raise KeyProblem(f"{key}.may_vanish is {quote(may_vanish)}; give true or false")
    numeric = [name for name in _OF_NUMBERS if name in table]
    is_category = "moves" in table or ("cost" in table and not (numeric or may_vanish))
    if "cost" in table:
        if not (is_category or may_vanish):
            raise KeyProblem(f"{key}.cost is for moves and may_vanish; leave it out")
        if not (cost := _size(f"{key}.cost", table["cost"], "give a number above 0")):
            raise KeyProblem(f"{key}.cost is 0; give a number above 0")
    if is_category and numeric:
        raise KeyProblem(
            f"{key} has moves, which are for categories, and {numeric[0]}, which is for numbers; "
            "leave one out"
        )
    if is_category:
        moves = _moves(f"{key}.moves", table.get("moves", "any"))
        option = ColumnOption(0.0, is_category=True, category_cost=cost, moves=moves, key=key)
    elif may_vanish or table.keys() & {"by", "up", "down"}:
        option = _with_range(_moving(key, _tolerance(key, table)), table)
    else:
        raise KeyProblem(f"{key} does not say how far it may be off; add by, up or down")
    return replace(option, missing_cost=cost if may_vanish else None)


def _moving(key: str, tolerance: Tolerance) -> ColumnOption:
    """A plain scale wherever that can say it."""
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
            raise KeyProblem(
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
        raise KeyProblem(f"{key} has min {low:g} above max {high:g}; exchange them")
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
        raise KeyProblem(f"{key} is {number:g}; {remedy}")
    return number


def _number(key: str, value: Any, remedy: str, open_end: float | None = None) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or not (abs(value) < _LARGEST or value == open_end):
        raise KeyProblem(f"{key} is {quote(value)}; {remedy}")
    return float(value)


def _moves(key: str, given: object) -> tuple[tuple[Category, Category], ...] | None:
    """Directed pairs, or None for any."""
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
            raise KeyProblem(f'{key} has over {_MAX_MOVES:,} pairs; list fewer, or give "any"')
        if not (own := [(start, end) for start in starts for end in ends if start != end]):
            raise KeyProblem(f"{key} holds {quote(each)}, which is no move; {_MOVES}")
        pairs += own
    if not pairs:
        raise KeyProblem(f'{key} is empty; {_MOVES}, or write "fixed"')
    return tuple(dict.fromkeys(pairs))


def _categories(key: str, given: object) -> list[Category]:
    listed = given if isinstance(given, list | tuple) else [given]
    return [each if isinstance(each, str) else _number(key, each, _MOVES) for each in listed]
