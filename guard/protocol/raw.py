"""A tensor's raw form, which gRPC and binary REST share.

Numbers are row-major and little-endian. Each text follows its length, in four bytes.
"""

import math
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

from guard.errors import quote
from guard.tensors import DTYPES, TEXT, Array

Bytes: TypeAlias = bytes | memoryview

MAX_AXES = 32
_BFLOAT = "BF16"  # numpy has no such type, so it is read as float32.


def to_raw(array: Array) -> bytes:
    if array.dtype.hasobject:
        return with_lengths(text.encode(errors="surrogateescape") for text in array.flat)
    return array.tobytes()


def with_lengths(values: Iterable[bytes]) -> bytes:
    """The raw form of texts or files: each value after its length."""
    return b"".join(len(value).to_bytes(4, "little") + value for value in values)


def count_values(shape: tuple[int, ...]) -> int:
    """The number of values in a shape. Raises `ValueError` for a shape that no array can have."""
    if len(shape) > MAX_AXES or (shape and min(shape) < 0):
        raise ValueError(
            f"expected at most {MAX_AXES} sizes, none negative, got {quote(list(shape))}"
        )
    return math.prod(shape)


def from_raw(datatype: str, shape: tuple[int, ...], raw: Bytes) -> Array:
    """The array of a raw tensor. Raises `ValueError` if the bytes do not fit its type and shape.

    Texts become `str`. Bytes in them that are not UTF-8 are escaped, as in file names.
    """
    count = count_values(shape)
    if (dtype := DTYPES.get(datatype)) is not None:
        if len(raw) != (size := count * dtype.itemsize):
            raise ValueError(f"expected {size} bytes for {datatype} {list(shape)}, got {len(raw)}")
        return np.ndarray(shape, dtype, raw)
    if datatype == TEXT:
        texts = [value.decode(errors="surrogateescape") for value in split_texts(raw, count)]
        return np.array(texts, object).reshape(shape)
    if datatype == _BFLOAT:
        return (from_raw("UINT16", shape, raw).astype(np.uint32) << 16).view(np.float32)
    raise ValueError(f"expected one of {', '.join([*DTYPES, TEXT])}, got {quote(datatype)}")


def split_texts(raw: Bytes, count: int) -> list[bytes]:
    """The inverse of `with_lengths`. Raises `ValueError` unless there are just `count` values."""
    values: list[bytes] = []
    start = 0
    while start < len(raw) and len(values) < count:
        end = start + 4 + int.from_bytes(raw[start : start + 4], "little")
        values.append(bytes(raw[start + 4 : end]))
        start = end
    if len(values) != count or start != len(raw):
        raise ValueError(f"expected {count} texts after their lengths, got {len(raw)} other bytes")
    return values
