"""Writing one result a row, as .npz or .csv. docs/formats.md describes the columns."""

import csv
import io
import json
import re
import zipfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import compress
from pathlib import Path
from typing import IO, Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

from calibration.data.reading import text_array
from calibration.data.stored import StoredRows
from guard.atomic import check_writable, replacing_file
from guard.errors import GuardError
from guard.tensors import Array
from guard.version import __version__

FORMAT_VERSION = 1
HEADER = "header"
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
_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")


def is_csv(path: Path) -> bool:
    return path.suffix.lower() == ".csv"


def check_table_path(path: Path, data: Path) -> None:
    if path.resolve() == data.resolve():
        raise GuardError(f"writing {path} would replace the data; give -o another file name")
    if path.suffix.lower() not in (".npz", ".csv") or path.is_dir():
        raise GuardError(f"cannot write {path}; give a file name that ends in .npz or .csv")
    check_writable(path)


def header(kind: str, **settings: Any) -> str:
    """What a table is, and what produced it, as JSON."""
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
    """Flags are 0 or 1. A column with several values a row becomes NAME_0, NAME_1 and so on."""
    flat: dict[str, Array] = {}
    for name in (name for name in columns if name not in left_out):
        column = columns[name][:]
        several = enumerate(column.T if column.ndim > 1 else ())
        flat |= {f"{name}_{number}": each for number, each in several} or {name: column}
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(_cells(np.array(list(flat), "T")))
    writer.writerows(zip(*map(_cells, flat.values()), strict=True))
    return text.getvalue()


def _cells(column: Array) -> Iterable[object]:
    if column.dtype.kind in "UT":
        return (t if _NUMBER.fullmatch(t) else _FORMULA.sub("'", t) for t in column.tolist())
    return column.astype(int) if column.dtype == bool else column


def write_table(path: Path, columns: Mapping[str, Array | StoredRows], table_header: str) -> None:
    with replacing_file(path) as file:
        if is_csv(path):
            file.write(to_csv(columns).encode())
        else:
            _write_npz(file, {**columns, HEADER: table_header})


def _write_npz(file: BinaryIO, arrays: Mapping[str, Any]) -> None:
    """As `numpy.savez` does, but stored rows and texts pass through memory a chunk at a time."""
    with zipfile.ZipFile(file, "w", compresslevel=1) as archive:
        for name, value in arrays.items():
            column = value if isinstance(value, StoredRows) else np.asarray(value)
            is_text = column.dtype.kind == "T"
            # The format pads each text to the longest, and compression takes that out again.
            archive.compression = zipfile.ZIP_DEFLATED if is_text else zipfile.ZIP_STORED
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                if isinstance(column, StoredRows):
                    _write_npy(member, column.dtype, column.shape, column.chunks())
                elif is_text:
                    _write_texts(member, column)
                else:
                    npy.write_array(member, column, allow_pickle=False)


def _write_texts(file: IO[bytes], texts: Array) -> None:
    """At one width, since numpy stores texts of any length only as a pickle."""
    flat = texts.ravel()
    dtype = np.dtype((str, np.strings.str_len(flat).max(initial=1)))
    step = max(1, _PADDED_BYTES_AT_ONCE // dtype.itemsize)
    chunks = (flat[start : start + step].astype(dtype) for start in range(0, len(flat), step))
    _write_npy(file, dtype, texts.shape, chunks)


def _write_npy(
    file: IO[bytes], dtype: np.dtype[Any], shape: tuple[int, ...], chunks: Iterable[Array]
) -> None:
    npy.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    file.writelines(chunk.tobytes() for chunk in chunks)
