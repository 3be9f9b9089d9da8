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
# As pandas, R, Excel, SQL, SAS and Weka write it. A dash may be an accountant's zero.
_MISSING = (
    "",
    "na",
    "n/a",
    "n.a.",
    "nan",
    "-nan",
    "<na>",
    "#n/a",
    "#na",
    "null",
    "none",
    "\\n",
    ".",
    "?",
)
NO_GAPS = "is not a number, and the model takes no gaps; fill it in, or remove that row"


class CellError(Exception):
    def __init__(self, column: int, row: int, cause: str) -> None:
        super().__init__(cause)
        self.column, self.row = column, row


def is_number(cell: str) -> bool:
    return bool(_ANY.fullmatch(cell.strip().replace(_MINUS, "-")))


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in _MISSING


def parse_columns(
    columns: Sequence["pd.Series[str]"], mark: str | None = None, gaps: bool = False
) -> tuple[list[Array], str | None]:
    """Float64, and a cell whose point may group thousands if nothing shows that it does not.

    All have the one decimal mark. Without `mark`, it is the one that the cells show.
    """
    columns = [
        column.str.replace(_MINUS, "-").str.lower().replace({"true": "1", "false": "0"})
        for column in columns
    ]
    missing = np.array([column.isin(_MISSING).to_numpy(bool) for column in columns]).T
    if not gaps:
        _refuse(missing, NO_GAPS)
    columns = [column.mask(gap, "0") for column, gap in zip(columns, missing.T, strict=True)]
    point, comma = (
        np.array([column.str.fullmatch(_FORMS[mark]).to_numpy(bool) for column in columns]).T
        for mark in ".,"
    )
    _refuse(~point & ~comma, "is not a number; repair it, or give --drop-columns")
    if mark is None:
        cause = "that other cells have; use one throughout"
        unclear = bool((point == comma).all())
        mark = "," if (comma & ~point).sum() > (point & ~comma).sum() else "."
    else:
        cause = "that --decimal names; repair it, or give the other"
        unclear = False
    _refuse(~(comma if mark == "," else point), f"does not have the decimal mark '{mark}' {cause}")
    doubtful = None
    if unclear:
        _refuse(
            np.array([column.str.contains(",").to_numpy(bool) for column in columns]).T,
            "may have a decimal comma, or a comma between thousands; "
            "give --decimal , or --decimal .",
        )
        doubtful = next((cell for column in columns for cell in column if "." in cell), None)
    grouping = f"{_SPACES}|" + re.escape("." if mark == "," else ",")
    plain = (c.str.replace(grouping, "", regex=True).str.replace(",", ".") for c in columns)
    return [
        np.where(gap, np.nan, column.to_numpy(np.float64))
        for column, gap in zip(plain, missing.T, strict=True)
    ], doubtful


def _refuse(faulty: Array, cause: str) -> None:
    if faulty.any():
        row, column = np.unravel_index(faulty.argmax(), faulty.shape)
        raise CellError(int(column), int(row), cause)
