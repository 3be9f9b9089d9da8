"""The columns that --segments names: a table's own, or the model's inputs where there is none."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from calibration.data.captures import is_capture
from calibration.data.dataset import Dataset, DataSource, load_dataset
from calibration.data.reading import Reading, as_name, text_array
from calibration.stats.grouping import Grouping, group_rows
from guard.bundle.columns import Column
from guard.bundle.preprocessing import Preprocessing
from guard.errors import GuardError, quote
from guard.rows.table import find_columns
from guard.tensors import Array


def load_with_segments(
    data: DataSource, limit: int | None, reading: Reading, inherited: Collection[str] = ()
) -> Dataset:
    """`load_dataset`, which also finds segments among the inputs of a capture or an array.

    A column that is `inherited` from another calibration is left out where the data lacks it.
    """
    if not reading.segments:
        return load_dataset(data, limit, reading)
    if _holds_only_inputs(data):
        dataset = load_dataset(data, limit, replace(reading, segments=()))
        return replace(dataset, segments=_from_inputs(dataset, reading, inherited))
    try:
        dataset = load_dataset(data, limit, reading)
    except GuardError as error:
        cause, _, rest = str(error).partition("; check its header")
        lacks = (name for name in reading.segments if f" no column {quote(name)}, only " in cause)
        if (lacking := next(lacks, None)) is None:
            raise
        if lacking not in inherited:
            hint = rest.partition("--columns")[2]  # About --encoding, if that was guessed.
            raise GuardError(f"{cause}; check --segments against its header{hint}") from error
        others = tuple(name for name in reading.segments if name != lacking)
        return load_with_segments(data, limit, replace(reading, segments=others), inherited)
    return dataset


def lacking_segments(dataset: Dataset, names: Sequence[str]) -> list[str]:
    """The columns among `names` that `load_with_segments` left out, since the data lacks them."""
    return [name for name in names if _place(as_name(name), list(dataset.segments)) is None]


def group_columns(
    columns: Mapping[str, Array],
    preprocessing: Preprocessing,
    first_copy: Array,
    edges: Mapping[str, Sequence[float]],
) -> dict[str, Grouping]:
    """The segments of each of a `Dataset`'s `columns`. `edges` are those of a bundle's bands."""
    categories = [
        preprocessing.feature_name(place)
        for place, column in enumerate(preprocessing.table or ())
        if (column.vocabulary, column.categories, column.seen) != (None, None, None)
    ]
    groupings = {}
    for name, values in columns.items():
        earlier = _place(name, list(edges))
        groupings[name] = group_rows(
            _as_written(values),
            first_copy,
            is_category=_place(name, categories) is not None,
            edges=() if earlier is None else list(edges.values())[earlier],
        )
    return groupings


def _holds_only_inputs(data: DataSource) -> bool:
    if isinstance(data, str | os.PathLike):
        return is_capture(Path(data)) or Path(data).suffix.lower() in (".npy", ".npz")
    rows = data[0] if isinstance(data, tuple) and data else data
    return isinstance(rows, np.ndarray) and rows.dtype.kind in "biuf"


def _from_inputs(
    dataset: Dataset, reading: Reading, inherited: Collection[str]
) -> dict[str, Array]:
    """Each segment column's values, taken from the model's inputs."""
    if len(dataset.x.shape) != 2:
        raise GuardError("--segments names a table's columns; leave it out, or give a table")
    width = dataset.x.shape[1]
    names = dataset.columns or reading.columns or ()
    names = names if len(names) == width else tuple(map(str, range(width)))
    columns = {}
    for name in reading.segments:
        if (place := _place(name, names)) is not None:
            values = np.concatenate([chunk[:, place] for chunk in dataset.chunks()]).astype(float)
            if dataset.vocabularies and (vocabulary := dataset.vocabularies[place]) is not None:
                values = text_array(
                    map(as_name, map(Column(vocabulary=vocabulary).text, values.tolist()))
                )
            columns[names[place]] = values
        elif name not in inherited:
            raise GuardError(
                f"--segments names {quote(name)}, and this data holds only the model's inputs, "
                f"{quote(list(names))}; name one of those, or give a table that has the column"
            )
    return columns


def _place(name: str, names: Sequence[str]) -> int | None:
    try:
        return find_columns([name], names)[0]
    except GuardError:
        return None


def _as_written(values: Array) -> Array:
    """Fractions that were stored in float32, with their shortest digits: 0.7, not 0.69999999."""
    if values.dtype.kind != "f":
        return values
    with np.errstate(over="ignore"):
        narrow = values.astype(np.float32)
    if not np.array_equal(narrow, values, equal_nan=True):
        return values
    return np.where(values == np.floor(values), values, narrow.astype(str).astype(float))
