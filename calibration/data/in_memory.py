"""Arrays, tensors, DataFrames and DataLoaders. Their libraries are known by their ways alone."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from calibration.data.numpy_files import MAX_UNPACKED_BYTES
from calibration.data.reading import Reading, Source
from calibration.data.stored import StoredRows
from guard.errors import GuardError, one_line, quote
from guard.tensors import Array

log = logging.getLogger(__name__)

_X_KEYS = ("x", "pixel_values", "image", "images", "input", "inputs", "features")
_Y_KEYS = ("y", "label", "labels", "target", "targets")
_KINDS = "give a path, an array, a tensor, a DataFrame, a pair (x, y) or a DataLoader"


def read_object(data: Any, reading: Reading, limit: int | None) -> Source:
    if isinstance(data, tuple):
        if len(data) != 2:
            raise GuardError(f"the data is a tuple of {len(data)}; {_KINDS}")
        labels = None if data[1] is None else _array(data[1])
        return replace(read_object(data[0], reading, limit), labels=labels)
    if hasattr(data, "iloc") and hasattr(data, "columns"):
        from calibration.data.tabular.columns import Table, read_table

        return read_table(Table.of_frame(data, "the DataFrame"), reading, limit)
    if hasattr(data, "__array__") or isinstance(data, list):
        return Source(StoredRows.of(_array(data)))
    if any(kind.__name__ == "Dataset" for kind in type(data).__mro__):  # Its items are single rows.
        items = data if isinstance(data, Iterable) else map(data.__getitem__, range(len(data)))
        return _gather(([part[None] for part in _parts(item)] for item in items), limit)
    if not isinstance(data, Iterable) or isinstance(data, Mapping):
        raise GuardError(f"the data is a {type(data).__name__}; {_KINDS}")
    if getattr(data, "drop_last", False):
        log.warning("The DataLoader has drop_last, so its last few rows may be left out.")
    return _gather(map(_parts, data), limit)


def _gather(batches: Iterator[list[Array]], limit: int | None) -> Source:
    """Up to one row past the limit, which tells that it cut the data."""
    kept: list[list[Array]] = []
    rows = size = 0
    for batch in batches:
        if not batch[0].ndim or (kept and _form(batch) != _form(kept[0])):
            raise GuardError(
                f"the batch at row {rows} has shape {list(batch[0].shape)}; "
                "give batches [rows, ...] whose rows all have one shape"
            )
        kept.append(batch)
        rows, size = rows + len(batch[0]), size + batch[0].nbytes
        if limit is not None and rows > limit:
            break
        if size > MAX_UNPACKED_BYTES:
            raise GuardError(
                f"the batches come to over {MAX_UNPACKED_BYTES >> 30} GiB; give a limit, or save "
                "them as .npy, which is read from disk as needed"
            )
    if not kept:
        raise GuardError("the data has no batches; give one or more rows")
    x, *y = map(np.concatenate, zip(*kept, strict=True))
    return Source(StoredRows.of(x), y[0] if y else None)


def _form(batch: list[Array]) -> list[object]:
    return [part.shape[1:] for part in batch] + [batch[0].dtype]


def _parts(batch: Any) -> list[Array]:
    """The rows, and their labels if there are any. They are copied: a loader may reuse memory."""
    if isinstance(batch, Mapping):
        x, y = ([batch[key] for key in keys if key in batch][:1] for keys in (_X_KEYS, _Y_KEYS))
        if not x:
            raise GuardError(f"a batch has the keys {quote(list(batch))}; name its rows x")
        batch = x + y
    return [_array(p).copy() for p in (batch[:2] if isinstance(batch, tuple | list) else [batch])]


def _array(value: Any) -> Array:
    if hasattr(value, "detach"):  # A tensor may need gradients, lie on a GPU, or be bfloat16.
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() else value
    try:
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise GuardError(f"cannot use the data ({one_line(error)}); {_KINDS}") from error
