"""Writing one result for each row, as .npz or CSV: margin files, score files and their like.

An .npz holds an array for each column, and in `header` a JSON string with its `format`, its
`format_version`, the release that it was `written_by`, and any settings. It never holds a pickle.
Each column of text has the width of its longest entry, and is compressed. The file stays small, but
`numpy.load` unpacks the padding, so with a few very long ids CSV is the better choice.

A CSV has a heading line, and no header or column of `_NPZ_ONLY`. Flags are 0 or 1, a column with
several values a row becomes NAME_0, NAME_1 and so on, and a `'` goes before any text that a
spreadsheet would run as a formula.

The module that makes each kind of file describes its columns.
"""

import io
import json
import re
import zipfile
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import compress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import orjson
from numpy.lib import format as npy

from calibration.data.reading import text_array
from calibration.data.stored import StoredRows
from guard.atomic import check_writable, replacing_file
from guard.errors import GuardError
from guard.tensors import Array
from guard.version import __version__

FORMAT_VERSION = 1
HEADER = "header"
PARQUET_HEADER = b"margin-guard"  # The key of the header in a Parquet file's metadata.
_NPZ_ONLY = (
    "example",
    "example_text",
    "row_digest",
    "gradient_margin",
    "search_margin",
    "searched",
    "flat",
    "attacked",
    "lower_bound",
    "upper_bound",
)
# Where a spreadsheet would see a formula begin. One that splits at semicolons begins a cell there.
_FORMULA = re.compile(r"""(?:^|(?<=;))(?=[\s"]*[-+=@\uff0b\uff0d\uff1d\uff20])""")
_PADDED_BYTES_AT_ONCE = 1 << 22
_NUMBER = re.compile(r"-?[0-9]+([.,][0-9]+)?([eE][-+]?[0-9]+)?")
_NEEDS_QUOTES = re.compile(r'[,"\r\n]')
_NEEDS_CARE = re.compile(r'[-+=@\uff0b\uff0d\uff1d\uff20,"\r\n]')


class Pieces(NamedTuple):
    """A column that can be read, in pieces of rows, as often as need be."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    read: Callable[[], Iterable[Array]]

    @classmethod
    def of(cls, value: Any) -> "Pieces":
        if isinstance(value, StoredRows):
            return cls(value.dtype, value.shape, value.chunks)
        if (array := np.asarray(value)).dtype.kind == "O":
            raise ValueError("an array of objects could be stored only as a pickle")
        return cls(array.dtype, array.shape, lambda: [array])


def is_csv(path: Path) -> bool:
    return path.suffix.lower() == ".csv"


def check_table_path(path: Path, data: Path, suffixes: Sequence[str] = (".npz", ".csv")) -> None:
    """Refuse an output path that is the data's, has none of the `suffixes`, or is not writable."""
    if path.resolve() == data.resolve():
        raise GuardError(f"writing {path} would replace the data; give -o another file name")
    if path.suffix.lower() not in suffixes or path.is_dir():
        ends = f"{', '.join(suffixes[:-1])} or {suffixes[-1]}"
        raise GuardError(f"cannot write {path}; give a file name that ends in {ends}")
    check_writable(path)


def header(kind: str, **settings: Any) -> str:
    """The JSON header of a file in the format `margin-guard-KIND`, with the settings behind it."""
    fields = {
        "format": f"margin-guard-{kind}",
        "format_version": FORMAT_VERSION,
        "written_by": __version__,
    }
    return json.dumps(fields | settings)


def class_column(prediction: Array, names: Sequence[str] | None) -> dict[str, Array]:
    """Each row's decision by name, if there are names: its class, top classes or labels.

    A negative number stands for no class, and has an empty name.
    """
    if names is None:
        return {}
    if prediction.ndim == 1:
        return {"class": text_array([*names, ""])[np.maximum(prediction, -1)]}
    if prediction.shape[1] == len(names):  # Labels, since top classes never are all of them.
        chosen = [list(compress(names, row)) for row in (prediction > 0).tolist()]
    else:
        chosen = [[names[n] for n in row if n >= 0] for row in prediction.tolist()]
    return {"class": text_array(", ".join(row) for row in chosen)}


def to_npz(arrays: Mapping[str, Any]) -> bytes:
    buffer = io.BytesIO()
    _write_npz(buffer, arrays)
    return buffer.getvalue()


def table_npz(columns: Mapping[str, Array], table_header: str) -> bytes:
    return to_npz({**columns, HEADER: table_header})


def to_csv(columns: Mapping[str, Array | StoredRows], left_out: Collection[str] = _NPZ_ONLY) -> str:
    flat = flattened({name: columns[name][:] for name in columns if name not in left_out})
    return csv_header(flat) + csv_lines(flat)


def flattened(columns: Mapping[str, Any]) -> dict[str, Any]:
    """The columns, with each that has several values a row split into NAME_0, NAME_1 and so on."""
    flat: dict[str, Any] = {}
    for name, column in columns.items():
        several = enumerate(column.T if getattr(column, "ndim", 1) > 1 else ())
        flat |= {f"{name}_{number}": each for number, each in several} or {name: column}
    return flat


def csv_header(names: Iterable[str]) -> str:
    return ",".join(_text_cells(list(names))) + "\n"


def csv_lines(columns: Mapping[str, Array]) -> str:
    """The rows as lines of CSV. Flags are 0 or 1, and no text can pass for a formula."""
    rows = zip(*map(_cells, columns.values()), strict=True)
    return "".join((",".join(row) or '""') + "\n" for row in rows)


def _cells(column: Array) -> list[str]:
    if column.dtype.kind not in "fiub" or not len(column):
        return _text_cells(["" if each is None else str(each) for each in column.tolist()])
    # orjson writes a number's shortest digits ten times as fast as numpy does.
    numbers = np.ascontiguousarray(column, np.uint8 if column.dtype == bool else None)
    cells = orjson.dumps(numbers, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1].decode().split(",")
    for row in np.flatnonzero(~np.isfinite(numbers)).tolist():
        cells[row] = str(numbers[row])
    return cells


def _text_cells(texts: list[str]) -> list[str]:
    """Strings as CSV cells, quoted where need be, and with any formula escaped.

    `csv.writer` would leave a carriage return unquoted where lines end without one.
    """

    def cell(text: str) -> str:
        text = text if _NUMBER.fullmatch(text) else _FORMULA.sub("'", text)
        return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text

    if not _NEEDS_CARE.search("".join(texts)):
        return texts
    return [text and cell(text) for text in texts]


def write_table(path: Path, columns: Mapping[str, Array | StoredRows], table_header: str) -> None:
    """Write the columns atomically: as CSV if the path says so, and otherwise as .npz."""
    with replacing_file(path) as file:
        if is_csv(path):
            file.write(to_csv(columns).encode())
        else:
            _write_npz(file, {**columns, HEADER: table_header})


def write_pieces(file: BinaryIO, columns: Mapping[str, Pieces]) -> None:
    """Write an .npz as `numpy.savez` does, but with only a piece of a column in memory at once."""
    with zipfile.ZipFile(file, "w", compresslevel=1) as archive:
        for name, (dtype, shape, pieces) in columns.items():
            if is_text := dtype.kind == "T":  # numpy stores texts of any length only as a pickle.
                longest = max((np.strings.str_len(p).max(initial=1) for p in pieces()), default=1)
                dtype = np.dtype((str, longest))
            # The format pads each text to the longest, and compression takes that out again.
            archive.compression = zipfile.ZIP_DEFLATED if is_text else zipfile.ZIP_STORED
            described = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
            step = max(1, _PADDED_BYTES_AT_ONCE // max(1, dtype.itemsize))
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array_header_1_0(member, described)
                for flat in map(np.ravel, pieces()):
                    for start in range(0, len(flat), step):
                        member.write(flat[start : start + step].astype(dtype).tobytes())


def _write_npz(file: BinaryIO, arrays: Mapping[str, Any]) -> None:
    write_pieces(file, {name: Pieces.of(value) for name, value in arrays.items()})
