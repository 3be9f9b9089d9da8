"""Estimating from its bytes how much memory a ModelInferRequest will take once it is parsed.

Two bytes on the wire can be a whole tensor, and one byte a 64-bit number. So a message far under
the limit on size could fill the memory, or keep the event loop for minutes.
"""

from collections.abc import Iterator

from guard import wire
from guard.errors import TooLargeError

MAX_FIELDS = 100_000  # A table takes about seven for each of its columns.
_ALWAYS_SMALL = 1 << 16
_BYTES_A_FIELD = 400
_BYTES_A_TYPED_BYTE = 24  # An integer or a text takes up to 8 for each, in arrays that double.
# The numbers of fields: in the request, in one of its inputs, and in an input's contents.
_INPUTS, _OUTPUTS = 5, 6
_SHAPE, _CONTENTS = 3, 5
_FLOATS = (6, 7)


def parsed_bytes(payload: bytes) -> int:
    """The memory that parsing takes, apart from plain copies. Too many fields are refused."""
    if len(payload) <= _ALWAYS_SMALL:
        return 0
    fields = typed = 0
    for outer, inner, value in _two_levels(memoryview(payload)):
        fields += max(1, len(value)) if (outer, inner) == (_INPUTS, _SHAPE) else 1
        if fields > MAX_FIELDS:
            raise TooLargeError(
                f"expected at most {MAX_FIELDS:,} tensors, parameters and other fields in a "
                "request, got more; put rows together in one tensor, or split the request"
            )
        if (outer, inner) == (_INPUTS, _CONTENTS):
            kind, first = next(_fields(value), (0, value))
            typed += len(value) - len(first) * (kind in _FLOATS)
    return _BYTES_A_FIELD * fields + _BYTES_A_TYPED_BYTE * typed


def _two_levels(request: memoryview) -> Iterator[tuple[int, int, memoryview]]:
    """The request's fields, and those of its inputs and outputs, with the numbers of both."""
    for outer, value in _fields(request):
        yield outer, 0, value
        if outer in (_INPUTS, _OUTPUTS):
            yield from ((outer, *field) for field in _fields(value))


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Each field's number and its bytes. A varint counts as none."""
    for number, kind, start, end in wire.fields(message, 0, len(message)):
        yield number, message[start : start if kind == wire.VARINT else end]
