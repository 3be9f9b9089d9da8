"""A fast path for ModelInfer messages that differ only in their id and their raw contents.

Nearly all of a client's requests do, and so do our replies. Protobuf's encoding of such a message
is the same bytes around those fields, so it is read or written without the protobuf library.
"""

from functools import lru_cache
from typing import NamedTuple

from guard.protocol.messages import ModelInferRequest, ModelInferResponse
from guard.wire import varint

# The tags of fields, each of which a length follows.
_ID, _RAW_OUTPUT, _RAW_INPUT = b"\x1a", b"\x32", b"\x3a"
_SHORT = 128  # A length below this takes one byte.


class RequestTemplate(NamedTuple):
    """The bytes of a request with one raw input: before its id, and from there to its content."""

    front: bytes
    middle: bytes
    content_bytes: int

    @classmethod
    def of(cls, head: bytes, name: str, version: str, content_bytes: int) -> "RequestTemplate":
        """The template of the requests that have this `head` and this size of content.

        `head` is the request as protobuf serialises it without its id and its raw content.
        """
        names = ModelInferRequest(model_name=name, model_version=version).SerializeToString()
        split = len(names) if head.startswith(names) else 0
        return cls(head[:split], head[split:] + _RAW_INPUT + varint(content_bytes), content_bytes)

    def read(self, payload: bytes) -> tuple[str, bytes] | None:
        """The id and the content of a request that fits this template. Any other gets None."""
        front, middle, content_bytes = self
        start = len(payload) - content_bytes
        end_of_id = start - len(middle)
        if end_of_id < len(front) or not (
            payload.startswith(front) and payload.startswith(middle, end_of_id)
        ):
            return None
        if not (field := payload[len(front) : end_of_id]):
            return "", payload[start:]
        size = len(field) - 2
        if 0 <= size < _SHORT and field[0] == _ID[0] and field[1] == size and field.isascii():
            return field[2:].decode(), payload[start:]
        return None


@lru_cache(256)
def reply_template(
    name: str, version: str, *outputs: tuple[str, str, tuple[int, ...], int]
) -> bytes:
    """A format for the operator %, which takes a reply's earlier bytes and then each raw output.

    An output is given by its name, its type, its shape and its size in bytes.
    """
    head = ModelInferResponse(model_name=name, model_version=version)
    for output, datatype, shape, _ in outputs:
        head.outputs.add(name=output, datatype=datatype, shape=shape)
    fixed = [head.SerializeToString(), *(_RAW_OUTPUT + varint(size) for *_, size in outputs)]
    escaped = [part.replace(b"%", b"%%") for part in fixed]
    return b"%b" + escaped[0] + b"".join(part + b"%b" for part in escaped[1:])


def id_field(name: str) -> bytes:
    encoded = name.encode()
    return _ID + varint(len(encoded)) + encoded
