"""Numbers in cells of text, with a decimal point or a decimal comma.

A column is joined into one text with a cell on each line, so that a pattern scans it at once.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from guard.tensors import Array

_PLAIN = r"[+-]?(?:[0-9]++{0}?+[0-9]*+|{0}[0-9]++)(?:e[+-]?[0-9]++)?"
_GROUPED = r"[+-]?[1-9][0-9]{{0,2}}(?:{0}[0-9]{{3}})++(?:{1}[0-9]*+)?"
_SPACES = " '\u00a0\u202f\u2019"  # These only ever group thousands.
_OTHER_MARK = {".": ",", ",": "."}
_FORMS = {
    mark: "|".join(
        [_PLAIN.format(f"[{mark}]")]
        + [_GROUPED.format(f"[{group}]", f"[{mark}]") for group in (other, _SPACES)]
    )
    for mark, other in _OTHER_MARK.items()
}
_EITHER = "|".join(_FORMS.values())
# As pandas, R, Excel, SQL, SAS and Weka write it. A dash may be an accountant's zero.
_MISSING = ("", "na", "n/a", "n.a.", "nan", "-nan", "<na>", "#n/a", "#na", "null", "none", "\\n")
_WORDS = {
    **dict.fromkeys((*_MISSING, ".", "?"), "nan"),
    **{sign + word: f"{sign}inf" for sign in ("", "+", "-") for word in ("inf", "infinity")},
    **{"true": "1", "false": "0"},
}


def _other_than(form: str) -> re.Pattern[str]:
    return re.compile(rf"\n(?!(?:{form}|nan|[+-]?inf)$)(.*)", re.MULTILINE)


_NUMBER = re.compile(f"{_EITHER}|true|false")
_WORD = re.compile(rf"\n(?![0-9])({'|'.join(map(re.escape, _WORDS))})$", re.MULTILINE)
_NO_NUMBER = _other_than(_EITHER)
_MISFIT = {mark: _other_than(form) for mark, form in _FORMS.items()}
_MARKED = re.compile(r"\n.*[.,].*")
_SENTENCE_WORDS = 4
MISSING_WORDS = frozenset(word for word, meaning in _WORDS.items() if meaning == "nan")


class CellError(Exception):
    """A cell that cannot be read. The message follows the cell in a sentence."""

    def __init__(self, column: int, row: int, cause: str) -> None:
        super().__init__(cause)
        self.column, self.row = column, row


class Parsed(NamedTuple):
    columns: dict[int, Array]  # Float64, with NaN for a missing value.
    are_whole: bool  # No cell has a decimal mark.


class Misfits(NamedTuple):
    """Cells of one column that cannot be read. `cause` follows such a cell in a sentence."""

    rows: list[int]
    cause: str
    have_other_mark: bool


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(_plain(cell.strip())))


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in MISSING_WORDS


def joined(cells: Sequence[str]) -> str:
    """A column as `parse_columns` takes it: a line break before each cell."""
    text = "\n".join(["", *map(str.strip, cells)])
    if text.count("\n") > len(cells):
        return joined([cell.replace("\n", "\t") for cell in cells])
    return _WORD.sub(lambda word: f"\n{_WORDS[word[1]]}", _plain(text))


def parse_columns(
    columns: Mapping[int, str], mark: str | None = None, may_group_by_points: bool = False
) -> Parsed:
    """The numbers in `joined` columns, which share one decimal mark: `mark`, or the one they show.

    Where nothing shows it, 1,234 is refused, and so is 1.234 if points may group thousands.
    """
    if mark is None:
        mark = _shown_mark(columns, may_group_by_points)
    else:
        _check_mark(columns, mark, "that --decimal names; repair it, or give the other")
    plain = str.maketrans(mark, ".", _SPACES + _OTHER_MARK[mark])
    numbers = {
        column: np.array(text.translate(plain).split("\n")[1:], np.float64)
        for column, text in columns.items()
    }
    return Parsed(numbers, not any(mark in text for text in columns.values()))


def count_marks(column: str) -> dict[str, int]:
    """Count the cells of a `joined` column that are numbers only with each decimal mark.

    The empty key counts those that are a different number with each, such as 1,234.
    """
    marked = "".join(_MARKED.findall(column))
    neither = len(_NO_NUMBER.findall(marked))
    only = {_OTHER_MARK[m]: len(misfit.findall(marked)) - neither for m, misfit in _MISFIT.items()}
    return only | {"": marked.count("\n") - neither - sum(only.values())}


def without_misfits(column: str, mark: str) -> tuple[str, list[Misfits]]:
    """Blank the cells of a `joined` column that are no numbers with that decimal `mark`.

    Returns the column with NaN in those cells, and which they were.
    """
    if not _MISFIT[mark].search(column):
        return column, []
    cells = column.split("\n")[1:]
    misfits = [row for row, cell in enumerate(cells) if _MISFIT[mark].match(f"\n{cell}")]
    texts = [row for row in misfits if _NO_NUMBER.match(f"\n{cells[row]}")]
    found = [Misfits(texts, _why_no_number(column), False)] if texts else []
    if others := sorted(set(misfits).difference(texts)):
        cause = f"does not have the decimal mark '{mark}' of the other cells; use one throughout"
        found.append(Misfits(others, cause, True))
    return _MISFIT[mark].sub("\nnan", column), found


def refuse_ambiguous(columns: Mapping[int, str], may_group_by_points: bool) -> None:
    """Refuse a cell whose value depends on the decimal mark, in columns that fit both."""
    for mark, name in ((",", "comma"), (".", "point"))[: 1 + may_group_by_points]:
        cause = f"may have a decimal {name}, or a {name} between thousands"
        _refuse(columns, re.compile(f"[{mark}]"), f"{cause}; give --decimal , or --decimal .")


def _shown_mark(columns: Mapping[int, str], may_group_by_points: bool) -> str:
    fitting = [
        mark for mark, misfit in _MISFIT.items() if not any(map(misfit.search, columns.values()))
    ]
    if not fitting:
        mark = min(_MISFIT, key=lambda m: sum(len(_MISFIT[m].findall(t)) for t in columns.values()))
        _check_mark(columns, mark, "that other cells have; use one throughout")
    if len(fitting) > 1:
        refuse_ambiguous(columns, may_group_by_points)
    return fitting[0]


def _check_mark(columns: Mapping[int, str], mark: str, whose: str) -> None:
    """Refuse a cell that is no number at all, or else one that has the other mark."""
    misfits = {column: text for column, text in columns.items() if _MISFIT[mark].search(text)}
    for column, text in misfits.items():
        if _NO_NUMBER.search(text):
            _refuse({column: text}, _NO_NUMBER, _why_no_number(text))
    _refuse(misfits, _MISFIT[mark], f"does not have the decimal mark '{mark}' {whose}")


def _refuse(columns: Mapping[int, str], faulty: re.Pattern[str], cause: str) -> None:
    for column, text in columns.items():
        if found := faulty.search(text):
            raise CellError(column, text.count("\n", 0, found.end()) - 1, cause)


def _why_no_number(column: str) -> str:
    texts = _NO_NUMBER.findall(column)
    if 2 * len(texts) <= column.count("\n") - column.count("\nnan"):
        return "is not a number; repair it, or give --drop-columns"
    if np.median([len(text.split()) for text in texts]) >= _SENTENCE_WORDS:
        return (
            "is free text, which has no small changes to measure; give the model's numeric "
            "features or embeddings, and name this column in --drop-columns"
        )
    return (
        "is text, where the model takes a number; encode the column as it was for training, "
        "or name it in --drop-columns"
    )


def _plain(text: str) -> str:
    return text.lower().replace("\u2212", "-")
