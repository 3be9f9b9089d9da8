"""One tensor on the wire, to and from an array."""

import math
from collections.abc import Iterable

import numpy as np

from guard.errors import GuardError, quote
from guard.protocol.messages import Message
from guard.tensors import DATATYPES, DTYPES, TEXT, Array

# FP16 has no typed form. Narrow integers share a field with wider ones.
_TYPED_FIELDS = {
    "BOOL": "bool_contents",
    "INT8": "int_contents",
    "INT16": "int_contents",
    "INT32": "int_contents",
    "INT64": "int64_contents",
    "UINT8": "uint_contents",
    "UINT16": "uint_contents",
    "UINT32": "uint_contents",
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
}


def encode_tensor(tensors: Message, raw_contents: Message, name: str, array: Array) -> None:
    """Append to a message's two parallel lists. Always raw: tritonclient reads no typed BOOL."""
    tensors.add(name=name, datatype=DATATYPES[array.dtype], shape=array.shape)
    raw_contents.append(array.tobytes())


def encode_typed(tensors: Message, name: str, array: Array) -> None:
    """For a peer that reads no raw contents."""
    tensor = tensors.add(name=name, datatype=DATATYPES[array.dtype], shape=array.shape)
    getattr(tensor.contents, _TYPED_FIELDS[tensor.datatype]).extend(array.ravel().tolist())


class RawTexts:
    """A text output's raw contents. Its rows differ in length, so a slice counts rows."""

    def __init__(self, array: Array) -> None:
        rows = array.reshape(len(array), -1)
        self._rows = [_with_lengths(text.encode() for text in row) for row in rows]

    def __getitem__(self, rows: slice) -> bytes:
        return b"".join(self._rows[rows])


def decode_texts(tensor: Message, raw: bytes) -> Array:
    """An array of `str`. Bytes that are not UTF-8 are escaped, as in file names."""
    texts, start = [], 0
    while start < len(raw):
        end = start + 4 + int.from_bytes(raw[start : start + 4], "little")
        texts.append(raw[start + 4 : end].decode(errors="surrogateescape"))
        start = end
    return np.array(texts, object).reshape(tensor.shape[:])


def _with_lengths(values: Iterable[bytes]) -> bytes:
    return b"".join(len(value).to_bytes(4, "little") + value for value in values)


def typed_to_raw(tensor: Message) -> bytes:
    """Take a tensor's typed contents out of it, as raw ones."""
    if tensor.datatype == TEXT:
        raw = _with_lengths(tensor.contents.bytes_contents)
    else:
        raw = decode_tensor(tensor, None).tobytes()
    tensor.ClearField("contents")
    return raw


def decode_tensor(tensor: Message, raw: bytes | None) -> Array:
    """Read raw contents if there are any, else typed ones.

    The declared shape is only compared with what arrived; nothing is allocated from it.
    """
    try:
        return _decode(tensor, raw)
    except (ValueError, OverflowError) as error:
        raise GuardError(f"tensor {quote(tensor.name)}: {error}") from error


def _decode(tensor: Message, raw: bytes | None) -> Array:
    datatype, shape = tensor.datatype, tensor.shape[:]
    if datatype not in DTYPES:
        raise ValueError(f"expected one of {', '.join(DTYPES)}, got {quote(datatype)}")
    if len(shape) > 32 or min(shape, default=0) < 0:
        raise ValueError(f"expected at most 32 sizes, none negative, got {quote(shape)}")
    dtype, count = DTYPES[datatype], math.prod(shape)

    if raw is not None:
        if tensor.HasField("contents") and tensor.contents.ListFields():
            raise ValueError("expected raw or typed contents, got both")
        if len(raw) != count * dtype.itemsize:
            raise ValueError(
                f"expected {count * dtype.itemsize} bytes for {datatype} {shape}, got {len(raw)}"
            )
        return np.frombuffer(raw, dtype).reshape(shape)

    if datatype not in _TYPED_FIELDS:
        raise ValueError(f"expected raw contents, the only form of {datatype}, got none")
    field = _TYPED_FIELDS[datatype]
    values = getattr(tensor.contents, field)
    if len(values) != count:
        raise ValueError(f"expected {count} values in {field} for {shape}, got {len(values)}")
    return np.fromiter(values, dtype, count).reshape(shape)
