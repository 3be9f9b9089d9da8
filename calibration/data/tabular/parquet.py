"""Reading a Parquet file, or a folder of Parquet parts, as one table."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.dataset

from calibration.data.labels import by_their_numbers
from calibration.data.tabular.columns import frame_index
from guard.errors import GuardError, one_line, quote
from guard.rows.table import Table, frame_table
from guard.tensors import Array

MAX_PARQUET_BYTES = 8 << 30  # Unpacked.
# A table format keeps the parts of its earlier versions too, and only its log tells them apart.
_TABLE_LOGS = {"_delta_log": "Delta Lake", "metadata": "Iceberg", ".hoodie": "Hudi"}


def read_parquet(path: Path, parts: list[Path]) -> tuple[Table, Array | None]:
    """The rows of the `parts` at `path` in the order of their names, and any index of pandas."""
    for name in (name for name in _TABLE_LOGS if (path / name).is_dir()):
        raise GuardError(
            f"{path} is a {_TABLE_LOGS[name]} table, whose parts may hold deleted rows; export "
            "it as plain Parquet"
        )
    try:
        dataset = pyarrow.dataset.dataset(
            by_their_numbers(list(map(str, parts))),
            format="parquet",
            partitioning="hive" if path.is_dir() else None,
            partition_base_dir=str(path),
        )
        _check_parts(path, list(dataset.get_fragments()))
        frame = dataset.to_table().to_pandas()
        described = (dataset.schema.pandas_metadata or {}).get("columns", ())
        # Parquet keeps a categorical column of numbers as its values alone.
        listed = {each["name"] for each in described if each["pandas_type"] == "categorical"}
    except (pyarrow.ArrowException, OSError, ValueError, KeyError, TypeError) as error:
        raise GuardError(f"{path} is damaged ({one_line(error)}); copy or save it again") from error
    categories = {
        number: sorted(column.dropna().unique().tolist())
        for number, (name, column) in enumerate(frame.items())
        if name in listed and column.dtype != "category"
    }
    return replace(frame_table(frame, str(path)), categories=categories), frame_index(frame)


def _check_parts(path: Path, parts: list[Any]) -> None:
    """Refuse too much data, and a part that lacks a column, which would be read as gaps."""
    names = set(parts[0].physical_schema.names)
    for part in parts:
        if differing := sorted(names.symmetric_difference(part.physical_schema.names)):
            raise GuardError(
                f"only one of {parts[0].path} and {part.path} has the column "
                f"{quote(differing[0])}; give parts of one table"
            )
    groups = [part.metadata.row_group(n) for part in parts for n in range(part.num_row_groups)]
    values = sum(g.column(n).num_values for g in groups for n in range(g.num_columns))
    if max(8 * values, sum(g.total_byte_size for g in groups)) > MAX_PARQUET_BYTES:
        raise GuardError(
            f"{path} unpacks to more than {MAX_PARQUET_BYTES >> 30} GiB; save a sample"
        )
