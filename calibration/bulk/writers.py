"""Score files, which `guard score` and `guard predict` write a chunk at a time.

A score file is Parquet, CSV or .npz, with one entry for each row of the data, in order. Its format,
`margin-guard-scores`, and its version are a JSON string: in Parquet under the metadata's key
`margin-guard`, and in an .npz as `header`. In Parquet and CSV, a column with several values a row
becomes NAME_0, NAME_1 and so on. Version 2 has these columns:

- Those of --keep-columns. One whose name the score file needs gets the prefix `data_`, except for
  ids named `id`, which take the place of the file's own.
- `prediction`, `logit_margin`, `margin`, `risk` and `brittle`: the guard's outputs. The prediction
  is -1 if the model has no answer, and the margin is infinite for a row that --flips exempts.
- `class`: the decision's name, where the classes have names.
- `id`: the row's file name or id. Without ids, where rows were passed over or sampled, there is its
  `line` in a text file, or else its `row` from 0.
- `reasons` and `explanation`, for a table: the columns that flip the row, and with --explain their
  changes. Both are empty for a row that is not confirmed.
- `scores` [rows, scores]: the model's own output that ranks the classes, unless it gives only
  labels. They are NaN if the model has no answer, and null in JSON.
- `confirmed` and `proven`: an adversarial example was found, or a proof that none exists. Both are
  false for a row that is only estimated.
- `uncovered` and `reason`: the row could not be judged, and so is flagged, and why.

Version 1 has no Parquet form, and lacks the kept columns, `scores`, `confirmed` and `proven`.

A kept column has its own type and nulls in Parquet. In CSV it has all its digits, dates as in ISO
8601, and an empty cell for a null. In an .npz it is text wherever numpy has no type for it, as for
whole numbers with nulls. In a chunk, kept columns are Arrow arrays, and the others are numpy
arrays.
"""

import json
import pickle
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, BinaryIO, TypeAlias

import numpy as np
import orjson

from calibration.data.result_files import (
    HEADER,
    PARQUET_HEADER,
    Pieces,
    check_table_path,
    csv_header,
    csv_lines,
    flattened,
    header,
    is_csv,
    write_pieces,
)
from guard.atomic import replacing_file
from guard.bundle.decision import EXEMPT
from guard.errors import GuardError, needs_extra
from guard.tensors import Array

Columns: TypeAlias = Mapping[str, Any]

FORMAT_VERSION = 2
_ROW_GROUP_ROWS, _ROW_GROUP_BYTES = 1 << 16, 32 << 20
_BYTES_IN_MEMORY = 1 << 20  # Of a temporary file. A larger one goes to disk.


def check_output(out: Path, data: Path) -> None:
    """Refuse an output path that would fail after the long work, or would destroy data.

    A Parquet score file may lie among the parts of the data, but may not replace one of them.
    """
    check_table_path(out, data, (".parquet", ".csv", ".npz"))
    if not _is_parquet(out):
        return
    with needs_extra("data"):
        from calibration.data.tabular.parquet import is_result

    is_inside = any(each.is_relative_to(data.resolve()) for each in _places(out))
    if is_inside and out.exists() and not is_result(out):
        raise GuardError(f"writing {out} would replace a part of the data; give -o another name")


def write_file(out: Path, chunks: Iterable[Columns], pandas_types: Mapping[str, Any]) -> None:
    """Write a score file, in the form that the suffix of `out` names.

    The file is moved into place only once it is whole, so a run that stops leaves any earlier one
    intact. `pandas_types` has what pandas noted of each kept column's type.
    """
    filed = map(_with_infinity, chunks)
    with replacing_file(out) as file:
        if is_csv(out):
            _write_csv(file, filed)
        elif _is_parquet(out):
            _write_parquet(file, filed, pandas_types)
        else:
            with tempfile.TemporaryFile(dir=out.resolve().parent) as spool:
                _write_npz(file, _Spool(spool, filed))


def print_csv(chunks: Iterable[Columns]) -> None:
    """Print the rows as CSV once the last is scored, so that a run that fails prints no table."""
    with _temporary_file() as file:
        _write_csv(file, map(_with_infinity, chunks))
        file.seek(0)
        shutil.copyfileobj(file, sys.stdout.buffer)
    sys.stdout.flush()


def print_json(chunks: Iterable[Columns], counts: Mapping[str, int]) -> None:
    """Print one JSON object: the `counts` after the last chunk, then a list for each column.

    JSON has no infinity, so an exempt row keeps the margin that was served.
    """
    write = sys.stdout.buffer.write
    with _temporary_file() as file:
        spool = _Spool(file, chunks)
        write(orjson.dumps(dict(counts))[:-1])
        for name in spool.names:
            write(b"," + orjson.dumps(name) + b":[")
            for number, piece in enumerate(spool.read(name)):
                values = piece.tolist() if isinstance(piece, np.ndarray) else piece.to_pylist()
                write(b"," * bool(number) + orjson.dumps(values, _in_words)[1:-1])
            write(b"]")
    write(b"}\n")
    sys.stdout.flush()


def _is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


def _places(path: Path) -> tuple[Path, Path]:
    """Where a file lies, and where its name does if it is a link."""
    return path.resolve(), path.parent.resolve() / path.name


def _with_infinity(columns: Columns) -> Columns:
    """The columns with an infinite margin for each exempt row, in place of the served `EXEMPT`."""
    return {**columns, "margin": np.where(columns["margin"] >= EXEMPT, np.inf, columns["margin"])}


def _header() -> str:
    return header("scores", format_version=FORMAT_VERSION)


@contextmanager
def _temporary_file() -> Iterator[IO[bytes]]:
    try:
        with tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY) as file:
            yield file
    except BrokenPipeError:
        raise
    except OSError as error:
        raise GuardError(
            f"cannot write the rows: {error.strerror or error}; free some space, also in "
            f"{tempfile.gettempdir()}, or name a file with -o"
        ) from error


def _write_csv(file: IO[bytes], chunks: Iterable[Columns]) -> None:
    for number, columns in enumerate(map(flattened, chunks)):
        cells = {k: v if isinstance(v, np.ndarray) else _as_text(v) for k, v in columns.items()}
        file.write((csv_header(cells) * (number == 0) + csv_lines(cells)).encode())


def _write_parquet(
    file: BinaryIO, chunks: Iterable[Columns], pandas_types: Mapping[str, Any]
) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def in_arrow(column: Any) -> Any:
        is_text = isinstance(column, np.ndarray) and column.dtype.kind == "T"
        return pa.array(column.tolist(), pa.string()) if is_text else column

    tables = (pa.table({k: in_arrow(v) for k, v in flattened(each).items()}) for each in chunks)
    held = [next(tables)]
    metadata = {PARQUET_HEADER: _header()}
    if pandas_types:  # Without them, pandas would read whole numbers beside a null as floats.
        noted = [{**each, "name": name, "field_name": name} for name, each in pandas_types.items()]
        metadata[b"pandas"] = json.dumps({"columns": noted, "index_columns": []})
    schema = held[0].schema.with_metadata(metadata)
    # A dictionary of floats takes long to build, and seldom pays.
    repeating = [each.name for each in schema if not pa.types.is_floating(each.type)]
    writer = pq.ParquetWriter(file, schema, use_dictionary=repeating)
    try:
        for table in tables:
            rows, size = sum(map(len, held)), sum(each.nbytes for each in held)
            if rows >= _ROW_GROUP_ROWS or size >= _ROW_GROUP_BYTES:
                writer.write_table(pa.concat_tables(held))
                held = []
            held.append(table)
        writer.write_table(pa.concat_tables(held))
        writer.close()
    except BaseException:
        # Arrow ends a file even as it is collected, and this one must never look whole.
        for close in (file.close, writer.close):
            with suppress(OSError, ValueError, pa.ArrowException):
                close()
        writer.is_open = False
        raise


def _write_npz(file: BinaryIO, spool: "_Spool") -> None:
    columns = {}
    for name in spool.names:
        read = partial(spool.read, name)
        if not isinstance(next(read()), np.ndarray):
            is_plain = all(map(_fits_numpy, read()))
            read = partial(_converted, spool, name, is_plain)
        first = next(read())
        columns[name] = Pieces(first.dtype, (spool.rows, *first.shape[1:]), read)
    write_pieces(file, columns | {HEADER: Pieces.of(_header())})


def _converted(spool: "_Spool", name: str, is_plain: bool) -> Iterator[Array]:
    """A kept column's pieces as numpy arrays: of its own type if `is_plain`, or else of text."""
    for piece in spool.read(name):
        yield piece.to_numpy(zero_copy_only=False) if is_plain else _as_text(piece)


def _fits_numpy(column: Any) -> bool:
    """Whether numpy has a type that holds a kept column's values, and its nulls if it has any."""
    from pyarrow import types

    kind = column.type
    if types.is_integer(kind) or types.is_boolean(kind):
        return not column.null_count
    is_local_time = types.is_timestamp(kind) and kind.tz is None
    return bool(types.is_floating(kind) or types.is_date(kind) or is_local_time)


def _as_text(column: Any) -> Array:
    """A kept column's values in all their digits. A null is the empty text."""
    import pyarrow as pa

    if not pa.types.is_duration(column.type):  # Arrow would leave out its unit.
        with suppress(pa.ArrowException):  # Lists, records, and bytes that are no text.
            column = column.cast(pa.large_string())
    return np.array(["" if each is None else _in_words(each) for each in column.to_pylist()], "T")


def _in_words(value: object) -> str:
    if isinstance(value, list | dict):
        return orjson.dumps(value, _in_words).decode()
    return value.hex() if isinstance(value, bytes) else str(value)


class _Spool:
    """Chunks in a temporary file, for the formats that hold one column after another."""

    def __init__(self, file: IO[bytes], chunks: Iterable[Columns]) -> None:
        self._file, self.rows = file, 0
        self._starts: dict[str, list[int]] = {}
        for columns in chunks:
            for name, column in columns.items():
                self._starts.setdefault(name, []).append(file.tell())
                # A slice of Arrow's would be pickled with all that it was cut from.
                own = (
                    column
                    if isinstance(column, np.ndarray)
                    else column.take(np.arange(len(column)))
                )
                pickle.dump(own, file, pickle.HIGHEST_PROTOCOL)
            self.rows += len(column)
        self.names = list(self._starts)

    def read(self, name: str) -> Iterator[Any]:
        for start in self._starts[name]:
            self._file.seek(start)
            yield pickle.load(self._file)  # noqa: S301 (only this process has the file)
