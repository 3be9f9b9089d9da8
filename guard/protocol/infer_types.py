"""The types of a request, a reply and their tensors, which are the same on every transport."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

from guard.detection.verdicts import PREFIX
from guard.errors import GuardError, quote
from guard.protocol.raw import MAX_AXES, Bytes, from_raw, to_raw
from guard.tensors import DATATYPES, TEXT, Array

Headers: TypeAlias = Sequence[tuple[str, str | bytes]]  # Lower-case keys. One in -bin holds bytes.
Parameters: TypeAlias = Mapping[str, Any]
Content: TypeAlias = Bytes | Callable[[], Bytes]
Reserve: TypeAlias = Callable[[int], None]

MODEL_VERSION = "1"  # The only version of an embedded model.
MAX_REQUEST_ROWS = 65_536
BYTES_A_TEXT = 128  # What Python takes for a short text, as bytes and as a string.
EPS_PARAMETER = f"{PREFIX}eps"
"""Another eps for this request's flag and risk, as a number or as a text such as '4/255'. A
value outside the range that the calibration supports is refused. Metrics and --on-brittle still
use the calibrated eps."""
EXTRA_OUTPUTS_PARAMETER = f"{PREFIX}extra_outputs"
"""The names of optional outputs to add to the usual ones, as a text with commas."""
IMAGE_INPUT = f"{PREFIX}image"
"""A JPEG, PNG or WebP file for each row, in place of the model's own input. It is BYTES of the
shape [rows], and in JSON each file is in base 64. The server decodes, resizes and normalises the
files as calibration did. The model's metadata does not list this input."""
NO_PARAMETERS: Parameters = MappingProxyType({})


class Tensor(NamedTuple):
    """A named tensor in its raw form.

    The content is checked only when it is read, since a sidecar passes on what it cannot read.
    """

    name: str
    datatype: str
    shape: tuple[int, ...]
    content: Content  # The raw form, or a function that makes it or raises `ValueError`.
    parameters: Parameters = NO_PARAMETERS
    source: Any = None  # What it was decoded from, for an encoder of the same format.

    @classmethod
    def of(cls, name: str, array: Array) -> "Tensor":
        fields = name, DATATYPES[array.dtype], array.shape, to_raw(array), NO_PARAMETERS, None
        return tuple.__new__(cls, fields)  # Its constructor takes twice as long.

    def raw(self) -> Bytes:
        """The raw content. Raises `GuardError` if what was sent makes none."""
        try:
            return self.content() if callable(self.content) else self.content
        except (ValueError, OverflowError) as error:
            raise GuardError(f"tensor {quote(self.name)}: {error}") from error

    def with_raw(self) -> "Tensor":
        """A tensor with the raw content worked out, for a reader that needs it repeatedly."""
        return self._replace(content=self.raw()) if callable(self.content) else self

    def array(self) -> Array:
        """The content as a read-only array.

        The shape is compared with the bytes that arrived, and nothing is allocated from it.
        """
        try:
            return from_raw(self.datatype, self.shape, self.raw())
        except ValueError as error:
            raise GuardError(f"tensor {quote(self.name)}: {error}") from error

    def array_bytes(self) -> int:
        """The memory that `array` takes beside the raw form, which numbers share."""
        if self.datatype != TEXT:
            return 0
        size = len(self.raw())
        return 2 * size + BYTES_A_TEXT * min(size // 4, abs(math.prod(self.shape[:MAX_AXES])))


class RequestedOutput(NamedTuple):
    name: str
    parameters: Parameters = NO_PARAMETERS


def faulty(fault: str) -> Content:
    """The content of a tensor that cannot be read. Reading it raises `fault` as a `ValueError`."""

    def refuse() -> Bytes:
        raise ValueError(fault)

    return refuse


def check_rows(name: str, shape: Sequence[int]) -> None:
    """Refuse an input with too many rows, which its shape tells before its values are parsed."""
    if shape and shape[0] > MAX_REQUEST_ROWS:
        raise GuardError(
            f"input {quote(name)}: expected at most {MAX_REQUEST_ROWS} rows, "
            f"got {shape[0]}; split the request"
        )


def reserve_nothing(size: int) -> None:
    """The `Reserve` of a request that no server's memory limit applies to."""


@dataclass(slots=True)
class InferRequest:
    """An inference request, whichever transport and format it came in."""

    model_name: str
    inputs: Sequence[Tensor]
    outputs: Sequence[RequestedOutput] = ()  # Empty for all.
    model_version: str = ""
    id: str = ""
    parameters: Parameters = field(default_factory=dict)
    deadline: float | None = None  # By `time.monotonic`.
    headers: Headers = ()  # Only a sidecar and a review read them.
    # What it was decoded from. An upstream of the same format gets that, with all that we do not
    # know of it. If it is `edited`, the model, the outputs and the parameters are taken from here.
    source: Any = None
    edited: bool = False
    # Its source has more than these fields, such as a signature, which may change the answer.
    has_other_fields: bool = False
    # Counts that many more bytes of memory toward this request, or raises `OverloadedError`.
    reserve: Reserve = reserve_nothing
    images: Sequence[bytes] = ()  # The files that its tensor was made from, one for each row.

    def seconds_left(self) -> float | None:
        return None if self.deadline is None else self.deadline - time.monotonic()


@dataclass(slots=True)
class InferReply:
    """A model's reply, whichever transport and format it came in or will leave in."""

    model_name: str
    outputs: list[Tensor]
    model_version: str = ""
    id: str = ""
    parameters: Parameters = field(default_factory=dict)
    headers: Headers = ()
    trailers: Headers = ()
    source: Any = None  # As a request's. The outputs are always taken from here.
