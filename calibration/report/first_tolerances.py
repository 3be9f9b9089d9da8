"""`guard tolerances`: drafting a tolerances file from a table alone, for its owner to edit."""

import logging
import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from calibration.inputs.derived import Derivation, find_derivations
from calibration.inputs.relations import first_breaks
from calibration.inputs.survey import Survey
from calibration.inputs.tolerances_file import toml_key, toml_text
from guard.bundle.columns import Column
from guard.bundle.relations import Relations
from guard.errors import quote
from guard.rows.numbers import is_missing, is_number
from guard.tensors import Array

log = logging.getLogger(__name__)

_OPENING = """\
# How far each column may be off, for --tolerances. The amounts are a first guess, at about a
# twentieth of each column's spread: replace them with what you know of your data's errors.
# List only the columns that the model takes. A column may be:
#   500                                    either way, by this amount
#   "5%"                                   of the row's own value
#   { up = 2, down = 0 }                   one way
#   { by = "10%", at_least = 50, min = 0 } also: max, step, may_vanish
#   "any"                                  any category
#   { moves = [["rent", "parents"]] }      only between these categories
#   "fixed"                                it does not change

# max_changed = 2                          # At most this many columns change at once.
# constraints = ["amount <= price"]        # Every example keeps them."""
_FIXED, _ANY = '"fixed"', '"any"'
_SHARE_OF_SPREAD = 0.05
_SAMPLE_ROWS = 5000
_FEW_CODES, _MANY_CODES = 12, 100
_SHARE_OF_IDS = 0.1  # With more distinct texts than this share of its rows, a column may be ids.
_MOST_DECIMALS = 6
_SHOWN_TEXTS, _SHOWN_CHARACTERS = 8, 30
_COMMENTS_AT = 42


class _Line(NamedTuple):
    """One entry under `[columns]` in the file."""

    name: str
    value: str
    comment: str
    otherwise: str = _FIXED  # The value to write if every column would otherwise be fixed.
    is_active: bool = True  # Otherwise it is commented out.

    def __str__(self) -> str:
        entry = f"{toml_key(self.name)} = {self.value}"
        return _commented(entry if self.is_active else f"# {entry}", self.comment)


def first_tolerances(survey: Survey, named_as_ids: Collection[str] = ()) -> str:
    """The text of a tolerances file that a model of the surveyed columns accepts as it is."""
    names, dataset = survey.names, survey.dataset
    derived, held = _derivations(survey) if survey.has_defaults else ({}, {})
    groups = {name: group for group in survey.groups for name in group.columns}
    sample = survey.rows(dataset.x[dataset.spread(min(len(dataset), _SAMPLE_ROWS))])
    lines, ids = [], []
    for place, name in enumerate(names):
        values = sample[:, place][~np.isnan(sample[:, place])]
        if (group := groups.get(name)) is not None:
            comment = f'One of {_shown(group.labels)}. Or "any"'
            free = _FIXED if any(survey.places[n] in held for n in group.columns) else _ANY
            lines += [_Line(group.name, _FIXED, comment, free)] * (name == group.columns[0])
        elif place in held and place not in derived:
            lines.append(_Line(name, _FIXED, held[place]))
        elif name in named_as_ids and len(np.unique(values)) == len(sample) > _FEW_CODES:
            ids.append(name)
        elif _is_like_ids(survey, place):
            ids.append(name)
            texts = f"{len(survey.vocabularies[place] or ()):,} texts in {len(dataset):,} rows"
            lines.append(_Line(name, _FIXED, f"Like an id, with {texts}", is_active=False))
        elif place not in derived:
            lines.append(_column(survey, place, values))
    if all(line.value == _FIXED for line in lines):
        lines = [line._replace(value=line.otherwise) for line in lines]

    default = _commented(
        '# default = "fixed"', "Without this, a column that is not listed stops the run"
    )
    if ids:
        default = _commented('default = "fixed"', f"For {_shown(ids)}, which may be no feature")
    sections = {
        "columns": list(map(str, lines)),
        "one_hot": [
            f"{toml_key(group.name)} = [{', '.join(map(toml_text, group.columns))}]"
            for group in survey.groups
        ],
        "derived": [each.line(names) for each in derived.values()],
    }
    tables = ("\n".join([f"[{title}]", *each]) for title, each in sections.items() if each)
    return "\n\n".join([f"{_OPENING}\n{default}", *tables]) + "\n"


def _derivations(survey: Survey) -> tuple[dict[int, Derivation], dict[int, str]]:
    """The formulas that hold as they are, and why the columns of any other must stay fixed."""
    names, found = survey.names, find_derivations(survey)
    derived: dict[int, Derivation] = {}
    read: set[int] = set()
    for each in found:
        is_written = not any("`" in names[place] for place in (each.first, each.second))
        if is_written and each.result not in read and each.result not in derived:
            derived[each.result] = each
            read.update(each.places)
    formulas = tuple((names[place], each.formula(names)) for place, each in derived.items())
    table, relations = (Column(),) * len(names), Relations(derived=formulas)
    broken = first_breaks(replace(survey.preprocessing, table=table, relations=relations), survey)
    derived = {n: each for n, each in derived.items() if ("derived", names[n]) not in broken}
    held = {
        place: f"Fixed, since {each.line(names)} holds, but cannot go under [derived] as it is"
        for each in found
        if each.result not in derived
        for place in each.places
    }
    for place, each in reversed(derived.items()):
        held |= dict.fromkeys(each.places, held[place]) if place in held else {}
    return derived, held


def _is_like_ids(survey: Survey, place: int) -> bool:
    """Whether a column has too many distinct words for a model to be likely to take it."""
    vocabulary = survey.vocabularies[place] or ()
    words = sum(not is_number(text) for text in vocabulary)
    if words == len(survey.dataset) > _FEW_CODES:
        return True
    return words > max(_MANY_CODES, _SHARE_OF_IDS * min(len(survey.dataset), _SAMPLE_ROWS))


def _column(survey: Survey, place: int, sample: Array) -> _Line:
    """A column's entry, guessed from its survey and a `sample` of its values that are present."""
    name, values, vocabulary = survey.names[place], survey.values[place], survey.vocabularies[place]
    missing = ", with missing values" * values.has_missing
    if vocabulary is not None:
        words = [text for text in vocabulary if not is_number(text) and not is_missing(text)]
        if 2 * len(words) < len(vocabulary):
            log.warning(
                "The column %s is written as fixed, since it has %s among its numbers: repair "
                "those cells if the model takes a number there.",
                quote(name),
                _shown(words),
            )
            return _Line(name, _FIXED, f"Numbers, but also the text {_shown(words)}{missing}")
        free = _ANY if len(vocabulary) <= _MANY_CODES else _FIXED
        return _Line(name, _FIXED, f'Text: {_shown(vocabulary)}{missing}. Or "any"', free)
    if not values.low < values.high:
        return _Line(
            name, _FIXED, f"Always {_number(values.low)}{missing}" if values.count else "Empty"
        )
    if values.is_binary:
        return _Line(name, _FIXED, f'0 or 1{missing}. Or "any"', _ANY)
    span = f"from {_number(values.low)} to {_number(values.high)}{missing}"
    quartiles = np.percentile(sample, [25, 75]) if len(sample) else (0, 0)
    spread = quartiles[1] - quartiles[0] or values.size
    amount = max(_round_number(_SHARE_OF_SPREAD * float(spread)), _resolution(sample))
    if not values.whole:
        return _Line(name, f"{amount:.15g}", f"Numbers {span}")
    steps, distinct = f"{max(1, amount):.15g}", len(np.unique(sample))
    is_numbering = values.low in (0, 1) and values.high < min(_MANY_CODES, 1.1 * distinct)
    if distinct <= _FEW_CODES or is_numbering:
        comment = f'Whole numbers {span}. Write {steps} for a quantity, or "any" for codes'
        return _Line(name, _FIXED, comment, steps)
    return _Line(name, steps, f"Whole numbers {span}")


def _resolution(sample: Array) -> float:
    """The greatest short decimal that all values are multiples of, or 0 if there is none."""
    stored = sample.astype(np.float32)
    for decimals in range(_MOST_DECIMALS + 1):
        whole = np.rint(sample * 10**decimals)
        if not (np.abs(whole) < 2**53).all():
            break
        if ((whole / 10**decimals).astype(np.float32) == stored).all():
            return float(np.gcd.reduce(whole.astype(np.int64)) / 10**decimals)
    return 0.0


def _round_number(size: float) -> float:
    """The nearest of 1, 2 and 5 times a power of ten, within what a file may hold."""
    size = min(max(size, 1e-20), 1e20)
    power = math.floor(math.log10(size))
    near = (float(f"{digit}e{power}") for digit in (1, 2, 5, 10))
    return min(near, key=lambda each: abs(math.log(each / size)))


def _number(value: float) -> str:
    return f"{value:.0f}" if value.is_integer() and abs(value) < 1e15 else f"{value:.6g}"


def _shown(texts: Sequence[str]) -> str:
    """The first few strings, quoted so that nothing in them can end a TOML comment."""
    some = (
        text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."
        for text in texts[:_SHOWN_TEXTS]
    )
    more = len(texts) - _SHOWN_TEXTS
    return ", ".join(map(toml_text, some)) + f" and {more:,} more" * (more > 0)


def _commented(line: str, comment: str) -> str:
    return f"{line:<{_COMMENTS_AT}} # {comment}."
