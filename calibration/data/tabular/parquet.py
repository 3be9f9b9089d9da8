"""Reading a Parquet file, or a folder of Parquet parts, as one table.

Parts are read in the natural order of their names, with any Hive partitions as columns. A column
whose type differs between parts gets one that holds them all, which is text if no other does. Score
files among the parts are passed over. The folder of a Delta Lake, Iceberg or Hudi table is refused,
since its parts may hold deleted rows.
"""

import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from calibration.data.labels import by_their_numbers
from calibration.data.result_files import PARQUET_HEADER
from calibration.data.tabular.blocks import INDEX, PLACE, ArrowCells, Block, TableFile
from guard.errors import GuardError, one_line, printable, quote
from guard.rows.table import Table
from guard.tensors import Array

log = logging.getLogger(__name__)

MAX_PARQUET_BYTES = 8 << 30  # Unpacked, of a table that is read into memory whole.
# A table format keeps the parts of its earlier versions too, and only its log tells them apart.
_TABLE_LOGS = {"_delta_log": "Delta Lake", "metadata": "Iceberg", ".hoodie": "Hudi"}
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
# Arrow cannot take rows from a view. Parquet stores both forms alike.
_NO_VIEWS = {pa.string_view().id: pa.large_string(), pa.binary_view().id: pa.large_binary()}
_BLOCK_ROWS, _BLOCK_VALUES = 8192, 1 << 20
_BUFFER_BYTES = 1 << 16  # For each column. Without one, a row group is read at once.


def read_parquet(path: Path, parts: list[Path]) -> tuple[Table, Array | None]:
    """The whole table of `open_parquet`, and any index of pandas."""
    file = open_parquet(path, parts, MAX_PARQUET_BYTES)
    whole = file.whole()
    return file.table(whole), file.index(whole)


def open_parquet(path: Path, parts: list[Path], most_bytes: int | None = None) -> TableFile:
    """Open the `parts` at `path` as one table. Refuse it if it unpacks to over `most_bytes`."""
    for name in (name for name in _TABLE_LOGS if (path / name).is_dir()):
        raise GuardError(
            f"{path} is a {_TABLE_LOGS[name]} table, whose parts may hold deleted rows; export "
            "it as plain Parquet"
        )
    parts = _without_results(list(map(Path, by_their_numbers(list(map(str, parts))))))
    stored, rows, size = _survey(parts)
    if most_bytes is not None and size > most_bytes:
        raise GuardError(f"{path} unpacks to more than {most_bytes >> 30} GiB; save a sample")
    partitions = _partitions(path, parts, stored.names)
    with _reading(path):
        noted = stored.pandas_metadata or {}
        pandas_types = {each.get("field_name"): each for each in noted.get("columns", ())}
        index_names = [each for each in noted.get("index_columns", ()) if each in stored.names]
        range_name, counted = _range_index(stored)
    if range_name is not None and range_name not in stored.names:
        stored, index_names = stored.append(pa.field(range_name, pa.int64())), [range_name]
    if index_names or len(counted) != rows or counted == range(rows):
        counted = range(0)
    fields = [each for each in stored if each.name not in index_names]
    fields += [pa.field(name, values.type) for name, values in partitions.items()]
    names = [each.name for each in fields]
    index_columns = {name: f"{INDEX}{level}" for level, name in enumerate(index_names)}

    def wanted(columns: Collection[int] | None) -> dict[str, Any]:
        """The field for each column of a block."""
        chosen = {str(n): fields[n] for n in (range(len(names)) if columns is None else columns)}
        return chosen | {key: stored.field(name) for name, key in index_columns.items()}

    def blocks(columns: Collection[int] | None) -> Iterator[Block]:
        start, chosen = 0, wanted(columns)
        for number, part in enumerate(parts):
            constants = {name: values[number] for name, values in partitions.items()}
            for block in _blocks(part, chosen, constants, start):
                yield block
                start += block.num_rows

    @cache
    def categories(column: int) -> list[Any] | None:
        """A categorical column's categories, or None for another column.

        Parquet stores a categorical column of numbers as its values alone, so only pandas' metadata
        tells that it is one.
        """
        cells = (block[str(column)].combine_chunks() for block in blocks([column]))
        if pa.types.is_dictionary(fields[column].type):
            return list({value: None for each in cells for value in each.dictionary.to_pylist()})
        if pandas_types.get(names[column], {}).get("pandas_type") != "categorical":
            return None
        return sorted({value for each in cells for value in each.drop_null().unique().to_pylist()})

    def table(block: Block) -> Table:
        cells = ArrowCells(block, len(names), categories)
        return Table(str(path), names, cells, block[PLACE].to_numpy())

    @cache
    def is_counting() -> bool:
        """Whether the stored index only counts the rows."""
        is_whole = len(index_names) == 1 and pa.types.is_integer(stored.field(*index_names).type)
        return is_whole and all(
            np.array_equal(block[f"{INDEX}0"].to_numpy(), block[PLACE].to_numpy())
            for block in blocks(())
        )

    def index(block: Block) -> Array | None:
        if counted:
            return np.asarray(counted.start + counted.step * block[PLACE].to_numpy())
        if not index_names or is_counting():
            return None
        values = [block[key].to_pylist() for key in index_columns.values()]
        return np.fromiter(zip(*values, strict=True) if values[1:] else values[0], object)

    types = [*((key, each.type) for key, each in wanted(None).items()), (PLACE, pa.int64())]
    empty = pa.schema(types).empty_table()
    return TableFile(
        rows, blocks, table, empty, (), index, index_columns, pandas_types=pandas_types
    )


def is_result(path: Path) -> bool:
    """Whether a Parquet file is one of ours, such as a score file."""
    with _reading(path):
        return PARQUET_HEADER in (pq.read_schema(path).metadata or {})


def _without_results(parts: list[Path]) -> list[Path]:
    """The parts without any score file that was written into their folder."""
    if len(parts) == 1 or not (data := [part for part in parts if not is_result(part)]):
        return parts
    for part in sorted(set(parts).difference(data))[:1]:
        log.warning("Passed over as no data: files of scores, such as %s.", printable(part))
    return data


def _survey(parts: list[Path]) -> tuple[Any, int, int]:
    """The schema that holds every part's values, the rows, and the bytes that they unpack to.

    A part that lacks a column is refused, since that would be read as missing values.
    """
    schema: Any = None
    rows = size = 0
    for part in parts:
        with _reading(part), pq.ParquetFile(part) as file:
            own, metadata = file.schema_arrow, file.metadata
        schema = own if schema is None else schema
        if differing := sorted(set(schema.names).symmetric_difference(own.names)):
            raise GuardError(
                f"only one of {parts[0]} and {part} has the column {quote(differing[0])}; give "
                "parts of one table"
            )
        for name in (name for name in own.names if own.get_field_index(name) < 0):
            raise GuardError(f"{part} has several columns {quote(name)}; rename them")
        if not own.equals(schema):
            fields = [_holding_both(each, own.field(each.name)) for each in schema]
            schema = pa.schema(fields, schema.metadata)
        rows += metadata.num_rows
        stored = sum(metadata.row_group(n).total_byte_size for n in range(metadata.num_row_groups))
        size += max(stored, 8 * metadata.num_rows * metadata.num_columns)
    fields = [each.with_type(_NO_VIEWS.get(each.type.id, each.type)) for each in schema]
    return pa.schema(fields, schema.metadata), rows, size


def _holding_both(first: Any, second: Any) -> Any:
    """The field for a column's types in two parts. It is text if they have nothing in common.

    Where a column of text is empty throughout a part, pandas gives it the type of a number.
    """
    schemas = [pa.schema([first]), pa.schema([second])]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive").field(0)
    except pa.ArrowException:
        return first.with_type(pa.large_string())


def _range_index(schema: Any) -> tuple[str | None, range]:
    """The name and the values of an index of which pandas stored only the ends and the step."""
    for level in (schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(level, dict):
            name = None if level["name"] is None else str(level["name"])
            return name, range(level["start"], level["stop"], level["step"])
    return None, range(0)


def _partitions(folder: Path, parts: list[Path], stored: Collection[str]) -> dict[str, Any]:
    """Each part's value for the columns that folders such as `year=2030` name.

    A column is whole numbers only if that loses nothing of how they are written, such as a zero.
    """
    found = []
    for part in parts:
        pairs = (name.partition("=") for name in part.relative_to(folder).parts[:-1])
        found.append({unquote(key): unquote(text) for key, is_pair, text in pairs if is_pair})
    columns = {}
    for key in {key: None for each in found for key in each if key not in stored}:
        texts = [None if each.get(key) == _NULL_PARTITION else each.get(key) for each in found]
        columns[key] = _as_integers(pa.array(texts, pa.string()))
    return columns


def _as_integers(texts: Any) -> Any:
    """Strings as the narrower of int32 and int64 that spells them the same, or else unchanged."""
    for kind in (pa.int32(), pa.int64()):
        try:
            numbers = texts.cast(kind)
        except pa.ArrowInvalid:
            continue
        return numbers if numbers.cast(pa.string()).equals(texts) else texts
    return texts


def _blocks(
    part: Path, fields: Mapping[str, Any], constants: Mapping[str, Any], start: int
) -> Iterator[Block]:
    """The rows of one part, whose first is row `start` of the table."""
    with _reading(part), pq.ParquetFile(part, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
        stored = {each.name for each in fields.values()}.intersection(file.schema_arrow.names)
        size = max(1, min(_BLOCK_ROWS, _BLOCK_VALUES // max(1, len(stored))))
        (_, counted), done = _range_index(file.schema_arrow), 0
        for group in range(file.num_row_groups):  # Arrow keeps what it read of earlier groups.
            for batch in file.iter_batches(size, [group], sorted(stored), use_threads=False):
                own = np.arange(done, done := done + batch.num_rows)
                columns = {PLACE: start + own}
                for key, field in fields.items():
                    if field.name in stored:
                        columns[key] = _as_type(batch[field.name], field, part)
                    elif field.name in constants:
                        columns[key] = pa.repeat(constants[field.name], len(own))
                    else:
                        numbers = counted.start + counted.step * own
                        columns[key] = pa.array(numbers, mask=own >= len(counted))
                yield pa.table(columns)


def _as_type(cells: Any, field: Any, part: Path) -> Any:
    try:
        return cells if cells.type == field.type else cells.cast(field.type)
    except pa.ArrowException as error:
        raise GuardError(
            f"the column {quote(field.name)} is {cells.type} in {part}, and another type in other "
            f"parts ({one_line(error)}); save all parts with one type"
        ) from error


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, KeyError, TypeError) as error:
        raise GuardError(f"{path} is damaged ({one_line(error)}); copy or save it again") from error
