"""Reading a table without a model, so that its own cells say which columns are text.

This stands apart from `calibration.inputs.survey`, which must load without pyarrow.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from calibration.config import DataSettings
from calibration.data.dataset import PARQUET_SUFFIXES, TEXT_SUFFIXES, Dataset
from calibration.data.folders import visible_files
from calibration.data.reading import Reading, as_name
from calibration.data.tabular.columns import read_table
from calibration.data.tabular.parquet import read_parquet
from calibration.data.tabular.text import read_text
from calibration.inputs.survey import Survey
from guard.bundle.preprocessing import AS_THEY_ARE, Preprocessing
from guard.errors import GuardError
from guard.rows.numbers import is_missing, is_number
from guard.rows.table import Table


def survey_table(path: Path, settings: DataSettings) -> tuple[Survey, set[str]]:
    """A survey of the table's features, and the names of those that are named like ids."""
    if settings.resize or settings.crop or settings.interpolation or settings.since:
        raise GuardError(
            "--resize, --crop, --interpolation and --since are not for a table; leave them out"
        )
    reading = replace(settings.reading, takes_missing=True, white=AS_THEY_ARE)
    table = _open(path, reading)
    names = read_table(table, reading).columns
    if names is None:
        raise GuardError(f"{path} has no header; add a line with the names of its columns")
    places = {as_name(heading): place for place, heading in enumerate(table.headings)}
    vocabularies = tuple(_vocabulary(table, places[name]) for name in names)
    index = reading.sampled(len(table))
    if index is None:
        index = np.arange(min(len(table), settings.limit or len(table)))
    x = read_table(table, replace(reading, vocabularies=vocabularies)).take(index).x
    dataset = Dataset(x, index, None, -np.inf, np.inf, columns=names, vocabularies=vocabularies)
    preprocessing = Preprocessing((len(names),), (0,), (1,), 0, None, columns=names)
    return Survey(preprocessing, dataset), {n for n in names if table.is_named_as_id(places[n])}


def _open(path: Path, reading: Reading) -> Table:
    if not path.exists():
        raise GuardError(f"cannot read {path}: there is no such file; check the path")
    files = [path.joinpath(*each) for each in visible_files(path)] if path.is_dir() else [path]
    if parts := [file for file in files if file.suffix.lower() in PARQUET_SUFFIXES]:
        return read_parquet(path, parts)[0]
    if path.is_dir() or path.suffix.lower() not in TEXT_SUFFIXES:
        raise GuardError(f"{path} is no table; give CSV, TSV or Parquet, with named columns")
    return read_text(path, reading)[0]


def _vocabulary(table: Table, column: int) -> tuple[str, ...] | None:
    """A column's distinct cells in sorted order, or None if they are all numbers."""
    if table.cells.is_numeric(column):
        return None
    values = table.cells.values(column)
    cells = {str(cell) for cell in values if cell is not None and str(cell) not in ("", "nan")}
    are_numbers = all(is_number(cell) or is_missing(cell) for cell in cells)
    return None if are_numbers else tuple(sorted(cells))
