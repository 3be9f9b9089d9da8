"""Reading Python objects: arrays, tensors, frames, lists of images, Datasets and DataLoaders.

Each is recognised by duck typing, so none of their libraries is imported.
"""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from calibration.data.images import read_listed
from calibration.data.numpy_files import MAX_UNPACKED_BYTES
from calibration.data.reading import Part, Reading, Source, text_array
from calibration.data.stored import StoredRows
from calibration.data.tabular.columns import frame_index, read_table
from guard.errors import GuardError, quote
from guard.rows.arrays import as_array
from guard.rows.images import as_images
from guard.rows.table import as_table, is_frame
from guard.tensors import Array

log = logging.getLogger(__name__)

_X_KEYS = ("x", "pixel_values", "image", "images", "input", "inputs", "features")
_Y_KEYS = ("y", "label", "labels", "target", "targets")
_KINDS = "give a path, a list of images, an array, a tensor, a frame, a pair (x, y) or a DataLoader"


def read_object(data: Any, reading: Reading, limit: int | None) -> Source:
    """A source for any such object, or for a pair of one and its labels."""
    if isinstance(data, tuple):
        if len(data) != 2:
            raise GuardError(f"the data is a tuple of {len(data)}; {_KINDS}")
        source = read_object(data[0], reading, limit)
        return source if data[1] is None else replace(source, labels=_labels(data[1]))
    if isinstance(data, list) and (images := as_images(data)) is not None:
        are_paths = all(isinstance(each, str | os.PathLike) for each in images)
        return read_listed(images, reading, list(map(str, images)) if are_paths else None)
    if (table := as_table(data)) is not None:
        return read_table(table, reading, frame_index(data))
    if hasattr(data, "__array__") or hasattr(data, "toarray") or isinstance(data, list):
        return Source.of(StoredRows.of(as_array(data)))
    if any(kind.__name__ == "Dataset" for kind in type(data).__mro__):  # Its items are single rows.
        return _read_items(data, reading, limit)
    if not isinstance(data, Iterable) or isinstance(data, Mapping):
        raise GuardError(f"the data is a {type(data).__name__}; {_KINDS}")
    if getattr(data, "drop_last", False):
        log.warning("The DataLoader has drop_last, so its last few rows may be left out.")
    return _gather(map(_parts, data), reading, limit)


def _labels(y: Any) -> Array:
    is_text = isinstance(y, list | tuple) and len(y) and all(isinstance(each, str) for each in y)
    return text_array(y) if is_text else _unpadded(as_array(y))


def _unpadded(values: Array) -> Array:
    """An array whose strings have their own lengths, so that joining batches pads none of them."""
    is_text = values.dtype.kind == "U"
    return text_array(values.flat).reshape(values.shape) if is_text else values


def _read_items(data: Any, reading: Reading, limit: int | None) -> Source:
    """A source for a torch Dataset. If it can be indexed, a sample loads only its own items."""
    numbers, items = None, data
    if not isinstance(data, Iterable):
        numbers = reading.sampled(len(data))
        items = map(data.__getitem__, range(len(data)) if numbers is None else numbers.tolist())
    rows = ([as_array(part)[None] for part in _parts(item)] for item in items)
    return replace(_gather(rows, reading, limit), numbers=numbers)


def _gather(batches: Iterator[list[Any]], reading: Reading, limit: int | None) -> Source:
    """Join batches in memory, and stop just past any `limit`, which shows that more rows exist."""
    first = None
    kept: list[list[Array]] = []  # Each batch's rows, then any labels, then any ids.
    unknown: dict[int, Counter[str]] = {}
    rows = size = 0
    for x, *y in batches:
        source = read_object((x if is_frame(x) else as_array(x), *(y or [None])), reading, None)
        part = source.take(np.arange(source.rows))
        if first is None:
            first, has_ids = source, part.ids is not None
            reading = replace(reading, columns=source.columns)  # Later frames go by these names.
        others = [source.labels, part.ids if has_ids else None]
        batch = [part.x[:], *(np.array(each) for each in others if each is not None)]  # Copies.
        if kept and _form(batch) != _form(kept[0]):
            raise GuardError(
                f"the batch at row {rows} has shape {list(batch[0].shape)} and type "
                f"{batch[0].dtype}; give batches [rows, ...] whose rows are all alike"
            )
        kept.append(batch)
        for place, texts in part.unknown_texts.items():
            unknown.setdefault(place, Counter()).update(texts)
        rows, size = rows + source.rows, size + batch[0].nbytes
        if limit is not None and rows > limit:
            break
        if size > MAX_UNPACKED_BYTES:
            raise GuardError(
                f"the batches come to over {MAX_UNPACKED_BYTES >> 30} GiB; give a limit on "
                "shuffled batches, a sample of their Dataset, or an .npy file, "
                "which is read as needed"
            )
    if first is None:
        raise GuardError("the data has no batches; give one or more rows")
    whole, *columns = map(_joined, zip(*kept, strict=True))
    stored = StoredRows.of(whole)

    def take(index: Array) -> Part:
        ids = columns[-1][index] if has_ids else None
        return Part(stored.take(index), ids, unknown_texts=unknown)

    labels = None if first.labels is None else columns[0]
    return replace(first, rows=rows, take=take, labels=labels, is_stream=True)


def _joined(parts: tuple[Array, ...]) -> Array:
    """The parts as one array, of text if any part is, since each chunk may guess its own type."""
    has_text = any(part.dtype.kind == "T" for part in parts)
    return np.concatenate([part.astype("T") if has_text else part for part in parts])


def _form(batch: list[Array]) -> list[object]:
    return [part.shape[1:] for part in batch] + [batch[0].dtype]


def _parts(batch: Any) -> list[Any]:
    """A batch's rows, followed by its labels if it has any."""
    if isinstance(batch, Mapping):
        x, y = ([batch[key] for key in keys if key in batch][:1] for keys in (_X_KEYS, _Y_KEYS))
        if not x:
            raise GuardError(f"a batch has the keys {quote(list(batch))}; name its rows x")
        return x + y
    return list(batch[:2]) if isinstance(batch, tuple | list) else [batch]
