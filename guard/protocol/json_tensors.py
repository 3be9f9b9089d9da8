"""Turning a tensor's values in JSON into its raw form.

Nested lists must have equal lengths. Integers are read exactly, and `null` is a missing value: NaN
among floats, and the empty string among texts.
"""

import asyncio
import contextlib
from functools import reduce
from operator import iadd
from typing import Any, TypeAlias

import msgspec
import numpy as np

from guard.errors import quote
from guard.protocol.infer_types import Content, faulty
from guard.protocol.json_reading import JsonReader, LongList
from guard.protocol.raw import MAX_AXES, count_values, to_raw
from guard.tensors import DTYPES, TEXT, Array

Shape: TypeAlias = tuple[int, ...]

RAGGED = "expected nested lists of equal lengths, got ragged or deeper ones"
# By the kind of an array, the JSON types that it takes. null is a missing value.
_TYPES: dict[str, set[type]] = {
    "f": {float, int, type(None)},
    "i": {int},
    "u": {int},
    "b": {bool},
    "O": {str, type(None)},
}
_INFERRED = {str: TEXT, bool: "BOOL", int: "INT64"}
_RAW_COPIES = 3  # As a tensor, in a batch, and on the way to an upstream.
_SMALL_BYTES = 4096  # Not worth counting.
_FEW = 16
_PACK = msgspec.msgpack.Encoder().encode
_PACKED_FLOAT = b"\xcb"


class TensorBuilder:
    """One tensor, built from its rows. Without a `datatype`, it takes the type that they show.

    An error in the values is kept as the `fault` and not raised, since a sidecar passes on what it
    cannot read.
    """

    def __init__(self, reader: JsonReader, datatype: str | None) -> None:
        self.datatype = datatype or ""
        self.shape: Shape = ()
        self.fault: str | None = None
        self._reader = reader
        self._is_inferred = datatype is None
        self._raw: bytes | bytearray = b""

    async def add(self, values: Any) -> None:
        """Append all of the tensor's values, or its next few rows."""
        shape = await self._read(values)
        self.shape = self._stacked(self.shape, shape) if self.shape else shape

    def content(self) -> Content:
        if self.fault is not None:
            return faulty(self.fault)
        return self._raw if isinstance(self._raw, bytes) else memoryview(self._raw).toreadonly()

    async def _read(self, values: Any) -> Shape:
        if self._reader.is_long:
            await asyncio.sleep(0)
        if type(values) is LongList:
            shape: Shape = ()
            async for run in self._reader.runs(values):
                more = await self._read(run)
                shape = self._stacked(shape, more) if shape else more
                if self.fault is not None:
                    break
            return len(values), *shape[1:]
        if type(values) is list and values and type(values[0]) is LongList:
            return 1, *await self._read(values[0])
        shape, flat = _flattened(values)
        if self.fault is None:
            try:
                self._append(flat)
            except (ValueError, OverflowError) as error:
                self.fault = str(error)
        return shape

    def _append(self, flat: list[Any]) -> None:
        if self._is_inferred:
            self._infer(set(map(type, flat)))
        raw = _to_raw(self.datatype, flat)
        if len(raw) > _SMALL_BYTES or self._reader.is_long:
            self._reader.reserve(_RAW_COPIES * len(raw))
        if self._raw:
            self._raw += raw
        else:
            self._raw = bytearray(raw) if self._reader.is_long else raw

    def _infer(self, kinds: set[type]) -> None:
        shown = _INFERRED.get(kinds.pop(), "FP32") if len(kinds) == 1 else "FP32"
        if (self.datatype, shown) == ("INT64", "FP32"):
            whole = np.frombuffer(self._raw, DTYPES["INT64"])
            self._raw = bytearray(whole.astype(float).astype(DTYPES[shown]).data)
            self.datatype = shown
        self.datatype = self.datatype or shown

    def _stacked(self, first: Shape, second: Shape) -> Shape:
        if first[1:] != second[1:]:
            self.fault = self.fault or RAGGED
        return first[0] + second[0], *first[1:]


async def read_data(reader: JsonReader, datatype: str, shape: Shape, data: Any) -> Content:
    """The raw content of a tensor that states its type and its shape. `data` is flat or nested."""
    values = TensorBuilder(reader, datatype)
    try:
        count = count_values(shape)
    except ValueError as error:
        return faulty(str(error))
    if type(data) is LongList and len(data) not in (count, *shape[:1]):
        return faulty(f"expected {count} values for {list(shape)}, got {len(data)} items")
    await values.add(data)
    if len(values.shape) > 1 and values.shape != shape:
        nested = quote(list(values.shape))
        values.fault = f"expected data that is flat or of shape {list(shape)}, got {nested}"
    elif values.fault is None and (found := count_values(values.shape)) != count:
        values.fault = f"expected {count} values for {list(shape)}, got {found}"
    return values.content()


def _flattened(values: Any) -> tuple[Shape, list[Any]]:
    """The shape and the flat values of nested lists.

    Where the lists are ragged or too deep, some of the values are still lists.
    """
    shape: list[int] = []
    level = [values]
    while level and type(first := level[0]) is list and len(shape) < MAX_AXES:
        if len(level) == 1:
            level = first
        elif set(map(type, level)) == {list} and len(set(map(len, level))) == 1:
            level = reduce(iadd, level, [])
        else:
            break
        shape.append(len(first))
    return tuple(shape), level


def _to_raw(datatype: str, flat: list[Any]) -> bytes:
    if datatype != TEXT and datatype not in DTYPES:
        raise ValueError(f"expected one of {', '.join([*DTYPES, TEXT])}, got {quote(datatype)}")
    dtype = DTYPES.get(datatype, np.dtype(object))
    doubles = _as_doubles(flat) if dtype.kind == "f" and len(flat) > _FEW else None
    if doubles is None and (others := set(map(type, flat)) - _TYPES[dtype.kind]):
        if others & {list, LongList}:
            raise ValueError(RAGGED)
        if dtype.kind in "iu" and any(type(each) is float and abs(each) >= 2**63 for each in flat):
            raise ValueError(f"expected {datatype} values, got one past their range")
        raise ValueError(f"expected {datatype} values, got a {min(t.__name__ for t in others)}")
    if datatype == TEXT:
        return to_raw(np.array([text or "" for text in flat], object))
    if dtype.kind != "f":
        return np.array(flat, dtype).tobytes()
    with np.errstate(over="ignore"):
        return (np.array(flat, float) if doubles is None else doubles).astype(dtype).tobytes()


def _as_doubles(flat: list[Any]) -> Array | None:
    """The values as an array of float64, or None unless all are numbers.

    MessagePack writes a float as a tag and eight bytes, which numpy reads in place. That checks the
    types and converts the values far faster than `set` and `np.array` do.
    """
    size = 9 * len(flat)
    with contextlib.suppress(
        msgspec.ValidationError, OverflowError, TypeError, UnicodeError, RecursionError
    ):
        packed = _PACK(flat)
        start = 3 if len(flat) < 1 << 16 else 5  # After the list's own tag and length.
        if len(packed) != start + size or packed[start::9] != _PACKED_FLOAT * len(flat):
            packed = _PACK(msgspec.convert(flat, list[float]))
        return np.ndarray(len(flat), ">f8", packed, start + 1, (9,))
    return None
