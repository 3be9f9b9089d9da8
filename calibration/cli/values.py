"""Parsers for the values of flags, such as fractions, sizes and lists of names."""

import re
from collections.abc import Callable, Iterable
from typing import TypeVar

import click

from calibration.data.reading import split_names
from guard.errors import quote
from guard.parsing import parse_number

_T = TypeVar("_T")
_Range = tuple[float | None, float | None]


def number(text: str) -> float:
    if (value := parse_number(text)) is None:
        raise click.BadParameter(f"{quote(text)} is not a number such as 0.03 or 8/255")
    return value


def numbers(text: str) -> tuple[float, ...]:
    return tuple(number(part) for part in text.split(","))


def bounds(text: str) -> tuple[float, ...] | str | None:
    word = text.lower()
    return None if word == "none" else word if word == "auto" else numbers(text)


def size(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[0-9]{1,9}([xX,][0-9]{1,9})?", text):
        raise click.BadParameter(f"{quote(text)} is not a size such as 224, or 480x640")
    return tuple(map(int, re.split("[xX,]", text)))


def scale(text: str) -> str | list[float] | dict[str, float]:
    return text.lower() if text.isalpha() else _for_features(text, number)


def feature_bounds(text: str) -> list[_Range] | dict[str, _Range]:
    return _for_features(text, _range)


def named_numbers(text: str) -> dict[str, float]:
    if not isinstance(given := _for_features(text, number), dict):
        raise click.BadParameter(f"{quote(text)} is not NAME=VALUE")
    return given


def names(texts: Iterable[str]) -> list[str]:
    return [name for text in texts for name in split_names(text)]


def costs(texts: Iterable[str]) -> dict[str, float | None]:
    """Each feature's cost, from NAME[=COST],..."""
    parts = [part.rpartition("=") for part in names(texts)]
    return {
        (name if equals else given).strip(): number(given) if equals else None
        for name, equals, given in parts
    }


def _for_features(text: str, value: Callable[[str], _T]) -> list[_T] | dict[str, _T]:
    parts = [part.rpartition("=") for part in split_names(text)]
    if all(equals for _, equals, _ in parts):
        return {name.strip(): value(given) for name, _, given in parts}
    if any(equals for _, equals, _ in parts):
        raise click.BadParameter(f"{quote(text)} names only some of its values")
    return [value(given) for _, _, given in parts]


def _range(text: str) -> _Range:
    low, colon, high = (part.strip() for part in text.partition(":"))
    if not colon:
        raise click.BadParameter(f"{quote(text)} is not a range such as 0:120, or 0:")
    return number(low) if low else None, number(high) if high else None
