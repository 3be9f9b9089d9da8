"""Graphs that take their weights from a bundle's model.onnx, as ONNX external data.

From format version 7, each tensor of `MIN_SHARED_BYTES` or more whose bytes model.onnx holds too is
stored as the `location` model.onnx, an `offset` and a `length`. So `onnx.load` opens these graphs
inside the bundle's folder. Float16 and integer weights are shared only if the model stores them as
`raw_data`. Sharing saves disk space; in memory, each open graph has its own copy.

Serving has no onnx package, and parsing a model would copy its weights, so this module edits the
bytes. ONNX Runtime gets only whole graphs, made from bytes whose hash was checked, since it would
read external data unchecked from the disk.
"""

import hashlib
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TypeAlias

from guard.errors import GuardError, quote
from guard.wire import DELIMITED, VARINT, Piece, delimited_field, fields, integer_field, read_varint

LOCATION = "model.onnx"
MIN_SHARED_BYTES = 1024  # As in the onnx package.
_MAX_BYTES = 2**31 - 1  # Protobuf's limits on one message.
_MAX_DEPTH = 100
_MAX_DIGITS = 10

# From onnx.proto: for each kind of message, the fields under which a TensorProto may lie.
_PARTS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 10: "tensor", 6: "graph", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}
_RAW_DATA, _EXTERNAL_DATA, _DATA_LOCATION = 9, 13, 14
_VALUES = (_RAW_DATA, 4, 10)  # Packed, float_data and double_data have the same bytes as raw_data.
_EXTERNAL = 1
_KEY, _VALUE = 1, 2  # In an entry of external_data.

_Span: TypeAlias = tuple[int, int]  # Where some bytes start and end.


def without_weights(graph: bytes, model: bytes) -> bytes:
    """`graph`, with a reference in place of each large tensor whose values `model` holds too."""
    places = {digest: values for _, values, digest in _large_tensors(model)}
    changed: dict[_Span, list[Piece]] = {}
    for tensor, _, digest in _large_tensors(graph):
        if digest in places:
            start, end = places[digest]
            pieces = _fields_except(graph, tensor, (*_VALUES, _EXTERNAL_DATA, _DATA_LOCATION))
            for key, value in {
                "location": LOCATION,
                "offset": start,
                "length": end - start,
            }.items():
                entry = delimited_field(_KEY, [key.encode()])
                entry += delimited_field(_VALUE, [str(value).encode()])
                pieces += delimited_field(_EXTERNAL_DATA, entry)
            changed[tensor] = [*pieces, integer_field(_DATA_LOCATION, _EXTERNAL)]
    return _edited(graph, changed)


def with_weights(graph: bytes, model: bytes) -> bytes:
    """The whole graph, with the values from `model` in place of each reference."""
    changed = {
        tensor: _fields_except(graph, tensor, (_EXTERNAL_DATA, _DATA_LOCATION))
        + delimited_field(_RAW_DATA, [memoryview(model)[start:end]])
        for tensor, (start, end) in references(graph, len(model)).items()
    }
    return _edited(graph, changed) if changed else graph


def references(graph: bytes, model_bytes: int) -> dict[_Span, _Span]:
    """Where each external tensor's values lie in a model of that size. Other places are refused."""
    found = {}
    for tensor in _external_tensors(graph):
        entries = dict(_entries(graph, tensor))
        if (location := entries.get("location", "")) != LOCATION:
            raise GuardError(f"it looks for weights in {quote(location)}, and not in {LOCATION}")
        start, length = (_size(entries.get(key, "")) for key in ("offset", "length"))
        if min(start, length) < 0 or start + length > model_bytes:
            raise GuardError(f"it looks for weights at a place that {LOCATION} does not have")
        found[tensor] = start, start + length
    if len(graph) + sum(end - start for start, end in found.values()) > _MAX_BYTES:
        raise GuardError("it is over the limit of 2 GiB with its weights")
    return found


def has_external_data(graph: bytes) -> bool:
    return any(_external_tensors(graph))


def _size(text: str) -> int:
    return int(text) if text.isdecimal() and len(text) <= _MAX_DIGITS else -1


def _large_tensors(graph: bytes) -> Iterator[tuple[_Span, _Span, bytes]]:
    """For each large tensor of a graph: its span, the span of its values, and their digest."""
    for tensor in _tensors(graph, lambda start, end: end - start >= MIN_SHARED_BYTES):
        for number, _, start, end in fields(graph, *tensor):
            if number in _VALUES and end - start >= MIN_SHARED_BYTES:
                yield tensor, (start, end), hashlib.sha256(memoryview(graph)[start:end]).digest()


def _external_tensors(graph: bytes) -> Iterator[_Span]:
    for tensor in _tensors(graph, lambda start, end: graph.find(b"location", start, end) >= 0):
        for number, kind, start, _ in fields(graph, *tensor):
            if (number, kind) == (_DATA_LOCATION, VARINT) and read_varint(graph, start)[0]:
                yield tensor


def _tensors(graph: bytes, may_hold_one: Callable[[int, int], bool]) -> Iterator[_Span]:
    """The tensors of a model. `may_hold_one` spares the reading of a tree's millions of fields."""
    messages = [("model", 0, len(graph), 0)]
    while messages:
        message, start, end, depth = messages.pop()
        if message == "tensor":
            yield start, end
        elif may_hold_one(start, end):
            if depth >= _MAX_DEPTH:
                raise GuardError(f"an ONNX graph is nested over {_MAX_DEPTH} levels deep")
            for number, kind, first, last in fields(graph, start, end):
                if kind == DELIMITED and number in _PARTS[message]:
                    messages.append((_PARTS[message][number], first, last, depth + 1))


def _entries(graph: bytes, tensor: _Span) -> Iterator[tuple[str, str]]:
    for number, _, start, end in fields(graph, *tensor):
        if number == _EXTERNAL_DATA:
            texts = {
                n: graph[a:b].decode("ascii", "replace") for n, _, a, b in fields(graph, start, end)
            }
            yield texts.get(_KEY, ""), texts.get(_VALUE, "")


def _fields_except(graph: bytes, message: _Span, numbers: Collection[int]) -> list[Piece]:
    kept: list[Piece] = []
    start = message[0]
    for number, _, _, end in fields(graph, *message):
        if number not in numbers:
            kept.append(memoryview(graph)[start:end])
        start = end
    return kept


def _edited(graph: bytes, changed: Mapping[_Span, list[Piece]]) -> bytes:
    """The model with these tensors replaced, and new lengths for the messages around them."""
    return b"".join(_pieces(graph, (0, len(graph)), changed, sorted(each[0] for each in changed)))


def _pieces(
    graph: bytes, message: _Span, changed: Mapping[_Span, list[Piece]], starts: list[int]
) -> list[Piece]:
    if message in changed:
        return changed[message]
    pieces: list[Piece] = []
    at = message[0]
    for number, _, start, end in fields(graph, *message):
        if bisect_left(starts, start) < bisect_left(starts, end):
            pieces += delimited_field(number, _pieces(graph, (start, end), changed, starts))
        else:
            pieces.append(memoryview(graph)[at:end])
        at = end
    return pieces
