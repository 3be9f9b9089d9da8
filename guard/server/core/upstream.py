"""The model server behind a sidecar, whatever it speaks."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from guard.errors import GuardError, UpstreamError
from guard.protocol.description import Fields
from guard.protocol.values import Headers, InferReply, InferRequest


class Lookup(NamedTuple):
    """A call that carries no prediction."""

    method: str  # By its name in gRPC, such as ModelMetadata.
    name: str = ""
    version: str = ""
    seconds: float | None = None
    headers: Headers = ()


class Upstream(Protocol):
    """Its calls raise `UpstreamError`. Build it on the event loop that it serves."""

    speaks_v1: bool  # Its requests have no types, so it can be sent one that we cannot read.

    async def infer(self, request: InferRequest, *, typed: bool = False) -> InferReply:
        """`typed` asks for the format's plainer form, for an upstream that reads no other."""

    async def look_up(self, lookup: Lookup) -> Fields:
        """The reply, with the fields that it has in gRPC."""

    async def watch(self, on_change: Callable[[bool], None]) -> None:
        """Keep connecting, for ever, and say each time that the connection comes or goes."""

    async def close(self) -> None: ...


def malformed(error: GuardError) -> UpstreamError:
    message = f"the upstream's reply is malformed: {error}; check what --upstream points at"
    return UpstreamError("UNKNOWN", message)
