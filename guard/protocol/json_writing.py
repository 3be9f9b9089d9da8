"""Writing JSON that holds arrays: at once if it is short, and otherwise a piece at a time."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import msgspec
import numpy as np

from guard.errors import GuardError
from guard.protocol.infer_types import Tensor
from guard.protocol.json_reading import MAX_DEPTH, PIECE_BYTES, JsonReader, LongList
from guard.protocol.raw import Bytes
from guard.tensors import DTYPES, Array

Write: TypeAlias = Callable[[Any], bytes]

_PIECE_VALUES = 1 << 14
_FEW_BYTES = 1024
# As `memoryview` names them. It has no half floats.
_FORMATS = {name: dtype.char for name, dtype in DTYPES.items() if dtype != np.float16}


class NamedRows:
    """A list with an object for each row, which has that row of each column."""

    def __init__(self, columns: Mapping[str, Array]) -> None:  # msgspec would unpack a dataclass.
        self.columns = columns

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __getitem__(self, rows: int | slice) -> Any:
        some = {name: array[rows, ...] for name, array in self.columns.items()}
        return NamedRows(some) if isinstance(rows, slice) else some

    @property
    def size(self) -> int:
        return sum(array.size for array in self.columns.values())


@dataclass(frozen=True)
class LongJson:
    """A long JSON text. It is written anew each time that it is iterated, and never held whole."""

    value: Any
    write: Write

    def __iter__(self) -> Iterator[Bytes]:
        gathered: list[Bytes] = []
        size = 0
        for text in _texts(self.value, self.write):
            gathered.append(text)
            size += len(text) + 32  # Each is some work, however short.
            if size >= PIECE_BYTES:
                yield b"".join(gathered)
                gathered, size = [], 0
        yield b"".join(gathered)


class Outgoing(NamedTuple):
    """A body to be sent: its JSON, and any binary data that follows."""

    json: bytes | LongJson
    binary: Sequence[Bytes] = ()


def values_of(tensor: Tensor, *, flat: bool) -> Any:
    """A tensor's values for JSON: an array, or a list where a few finite numbers make it faster."""
    raw, shape = tensor.raw(), tensor.shape
    if len(raw) <= _FEW_BYTES and (form := _FORMATS.get(tensor.datatype)) is not None:
        try:
            view: Any = memoryview(raw)
            shaped, values = view.cast(form, shape), view.cast(form).tolist()
        except (TypeError, ValueError, OverflowError):  # `array` says what is wrong, if anything.
            pass
        else:
            if math.isfinite(sum(values)):
                return values if flat or len(shape) == 1 else shaped.tolist()
    return tensor.array().ravel() if flat else tensor.array()


def write_json(value: Any) -> bytes:
    """Standard JSON, in which NaN and infinity become null."""
    try:
        return _ENCODER.encode(value)
    except (UnicodeError, RecursionError):
        return write_as_python(value)


def write_as_python(value: Any) -> bytes:
    """JSON that keeps the NaN of a document that was read with it. In arrays, NaN becomes null."""
    return _write_slowly(_with_nulls, value)


def write_with_nan(value: Any) -> bytes:
    """JSON with NaN and Infinity written as such, in arrays too."""
    return _write_slowly(np.ndarray.tolist, value)


class Style(NamedTuple):
    """How a document is to be written."""

    write: Write = write_json
    is_long: bool = False  # Write it in pieces, however small its arrays.

    def text_of(self, document: Any, values: int) -> bytes | LongJson:
        """A document's text, at once or in pieces. `values` counts the values in its arrays."""
        is_long = self.is_long or values > 4 * _PIECE_VALUES
        return LongJson(document, self.write) if is_long else self.write(document)


def style_of(reader: JsonReader) -> Style:
    """The style in which to write again what this reader has read."""
    return Style(write_json if reader.is_standard else write_as_python, reader.is_long)


def _write_slowly(to_lists: Callable[[Array], Any], value: Any) -> bytes:
    try:
        return json.dumps(value, separators=(",", ":"), default=partial(_listed, to_lists)).encode()
    except RecursionError as error:
        raise GuardError("the JSON is nested too deeply to be passed on") from error


def _listed(to_lists: Callable[[Array], Any], value: Array | NamedRows) -> Any:
    if not isinstance(value, NamedRows):
        return to_lists(value)
    rows = zip(*map(to_lists, value.columns.values()), strict=True)
    return [dict(zip(value.columns, row, strict=True)) for row in rows]


def _with_nulls(array: Array) -> Any:
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        array = np.where(np.isfinite(array), array, np.array(None))
    return array.tolist()


_ENCODER = msgspec.json.Encoder(enc_hook=partial(_listed, np.ndarray.tolist))


def _texts(value: Any, write: Write, depth: int = 0) -> Iterator[Bytes]:
    """Yield the JSON of a value in short pieces."""
    if isinstance(value, LongList):
        yield from value.as_it_came()
    elif isinstance(value, np.ndarray | NamedRows) and value.size > _PIECE_VALUES:
        step = _PIECE_VALUES * len(value) // value.size
        for start in range(0, len(value), step or 1):
            yield b"," if start else b"["
            if step:
                yield write(value[start : start + step])[1:-1]
            else:
                yield from _texts(value[start], write)
        yield b"]"
    elif not _may_be_long(value) or depth > MAX_DEPTH:
        yield write(value)
    elif isinstance(value, dict):
        for number, (key, item) in enumerate(value.items()):
            yield b"%b%b:" % (b"," if number else b"{", write(key))
            yield from _texts(item, write, depth + 1)
        yield b"}"
    else:
        for number, item in enumerate(value):
            yield b"," if number else b"["
            yield from _texts(item, write, depth + 1)
        yield b"]"


def _may_be_long(value: Any) -> bool:
    """Whether a value may hold an array or a long list. A list of plain values is always short."""
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], dict)
    return isinstance(value, dict) and bool(value)
