"""Protobuf's wire format, for reading and editing a large message without a copy of it."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

VARINT, DELIMITED = 0, 2  # Wire types.
_FIXED_BYTES = {1: 8, 5: 4}  # By wire type.
_TAG_BITS = (1 << 32) - 1  # Protobuf's own parser drops the others.

Piece: TypeAlias = bytes | memoryview


def fields(data: Piece, start: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Yield each field of the message `data[start:end]`.

    A field is its number, its wire type, and where its value starts and ends. A malformed message
    raises nothing here, and is left for protobuf's parser to refuse.
    """
    while start < end:
        tag, start = read_varint(data, start)
        kind = tag & 7
        stop = start + _FIXED_BYTES.get(kind, 0)
        if kind in (VARINT, DELIMITED):
            size, stop = read_varint(data, start)
            if kind == DELIMITED:
                start, stop = stop, stop + size
        yield (tag & _TAG_BITS) >> 3, kind, start, min(stop, end)
        start = stop


def read_varint(data: Piece, at: int) -> tuple[int, int]:
    """A varint's value, and where it ends."""
    value = length = 0
    for byte in data[at : at + 10]:
        value |= (byte & 127) << 7 * length
        length += 1
        if byte < 128:
            break
    return value, at + length


def integer_field(number: int, value: int) -> bytes:
    """The encoding of a field that holds a non-negative integer."""
    return varint(number << 3 | VARINT) + varint(value)


def delimited_field(number: int, pieces: Sequence[Piece]) -> list[Piece]:
    """The encoding of a length-delimited field, in pieces, so that its value is not copied."""
    return [varint(number << 3 | DELIMITED) + varint(sum(map(len, pieces))), *pieces]


def varint(value: int) -> bytes:
    """The encoding of a non-negative integer: 7 bits a byte, the lowest first."""
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)
