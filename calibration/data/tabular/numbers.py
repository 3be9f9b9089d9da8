"""Numbers in cells of text, with a decimal point or a decimal comma."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from guard.tensors import Array

_PLAIN = r"[+-]?(?:[0-9]+{0}?[0-9]*|{0}[0-9]+)(?:[eE][+-]?[0-9]+)?"
_GROUPED = r"[+-]?[1-9][0-9]{{0,2}}(?:{0}[0-9]{{3}})+(?:{1}[0-9]*)?"
_SPACES = "[ '\u00a0\u202f\u2019]"  # These only ever group thousands.
_FORMS = {
    mark: "|".join(
        [_PLAIN.format(re.escape(mark))]
        + [_GROUPED.format(group, re.escape(mark)) for group in (re.escape(other), _SPACES)]
    )
    for mark, other in (".,", ",.")
}
_ANY = re.compile("|".join([*_FORMS.values(), "(?i:true|false)"]))
_MINUS = "\u2212"


class CellError(Exception):
    def __init__(self, column: int, row: int, cause: str) -> None:
        super().__init__(cause)
        self.column, self.row = column, row


def is_number(cell: str) -> bool:
    return bool(_ANY.fullmatch(cell.strip().replace(_MINUS, "-")))


def parse_columns(columns: Sequence["pd.Series[str]"]) -> list[Array]:
    """Float64. All have the one decimal mark, which is never guessed: 1,234 reads in two ways."""
    columns = [
        column.str.replace(_MINUS, "-").str.lower().replace({"true": "1", "false": "0"})
        for column in columns
    ]
    point, comma = (
        np.array([column.str.fullmatch(_FORMS[mark]).to_numpy(bool) for column in columns]).T
        for mark in ".,"
    )
    _refuse(~point & ~comma, "is not a number; repair it, or give --drop-columns")
    mark = "," if (comma & ~point).sum() > (point & ~comma).sum() else "."
    _refuse(
        ~(comma if mark == "," else point),
        f"does not have the decimal mark '{mark}' that other cells have; use one throughout",
    )
    if (point == comma).all():
        _refuse(
            np.array([column.str.contains(",").to_numpy(bool) for column in columns]).T,
            "may have a decimal comma, or a comma between thousands; save it with neither",
        )
    grouping = f"{_SPACES}|" + re.escape("." if mark == "," else ",")
    return [
        column.str.replace(grouping, "", regex=True).str.replace(",", ".").to_numpy(np.float64)
        for column in columns
    ]


def _refuse(faulty: Array, cause: str) -> None:
    if faulty.any():
        row, column = np.unravel_index(faulty.argmax(), faulty.shape)
        raise CellError(int(column), int(row), cause)
