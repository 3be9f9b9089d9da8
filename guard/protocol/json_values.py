"""JSON bodies, and the values of a tensor in them."""

import json
from typing import Any

import numpy as np

from guard.errors import GuardError, one_line, quote
from guard.protocol.raw import Bytes, count_values, to_raw
from guard.tensors import DTYPES, TEXT, Array

# By the kind of an array, the JSON types that it takes. null is a missing value.
_TYPES: dict[str, set[type]] = {
    "f": {float, int, type(None)},
    "i": {int},
    "u": {int},
    "b": {bool},
    "O": {str, type(None)},
}


def parse_json(text: Bytes) -> Any:
    """By the standard library, which takes the NaN that Python's clients write."""
    try:
        return json.loads(bytes(text))
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else one_line(error)
        raise GuardError(f"expected JSON, got {len(text)} bytes that are not ({cause})") from error


def write_json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def as_objects(data: Any) -> Array:
    """Where the lists are ragged or too deep, its elements are lists. No text is copied."""
    try:
        return np.array(data, object)
    except ValueError as error:
        raise ValueError("expected nested lists of equal lengths, got ragged ones") from error


def data_to_raw(datatype: str, shape: tuple[int, ...], data: Any) -> bytes:
    """`data` is flat, or nested. Raises `ValueError`."""
    if datatype != TEXT and datatype not in DTYPES:
        raise ValueError(f"expected one of {', '.join([*DTYPES, TEXT])}, got {quote(datatype)}")
    dtype = DTYPES.get(datatype, np.dtype(object))
    values = as_objects(data)
    if values.ndim > 1 and values.shape != shape:
        nested = quote(list(values.shape))
        raise ValueError(f"expected data that is flat or of shape {list(shape)}, got {nested}")
    values = values.reshape(-1)
    others = set(map(type, values)) - _TYPES[dtype.kind]
    if list in others:
        raise ValueError("expected nested lists of equal lengths, got ragged or deeper ones")
    if others:
        raise ValueError(f"expected {datatype} values, got a {min(t.__name__ for t in others)}")
    if len(values) != (count := count_values(shape)):
        raise ValueError(f"expected {count} values for {list(shape)}, got {len(values)}")
    if datatype == TEXT:
        values = np.array([text or "" for text in values], object)
    with np.errstate(over="ignore"):
        return to_raw(values.astype(dtype))


def to_lists(array: Array) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        array = np.where(np.isfinite(array), array, np.array(None))
    return array.tolist()
