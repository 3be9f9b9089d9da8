"""The interface to the model server behind a sidecar, and finding the scores in its replies."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from guard.bundle.manifest import ModelSpec
from guard.detection.activations import scores_width
from guard.errors import GuardError, UpstreamError, quote
from guard.protocol.description import Fields
from guard.protocol.infer_types import Headers, InferReply, InferRequest
from guard.protocol.rest_v1 import PREDICTIONS
from guard.server.core.top_classes import PRINTING_ERROR, read_all_classes
from guard.tensors import TEXT, Array


class Lookup(NamedTuple):
    """A call that carries no prediction."""

    method: str  # By its name in gRPC, such as ModelMetadata.
    name: str = ""
    version: str = ""
    seconds: float | None = None
    headers: Headers = ()


class Upstream(Protocol):
    """A model server, over any transport.

    Its calls raise `UpstreamError`. Build it on the event loop that it serves.
    """

    speaks_v1: bool  # Its requests have no types, so it can be sent one that we cannot read.

    async def infer(self, request: InferRequest, *, typed: bool = False) -> InferReply:
        """Run a request. `typed` asks for the plainer form: gRPC's typed contents, or JSON."""

    async def look_up(self, lookup: Lookup) -> Fields:
        """The reply to a lookup, with the fields that it has in gRPC."""

    async def watch(self, on_change: Callable[[bool], None]) -> None:
        """Keep connecting, for ever, and say each time that the connection comes or goes."""

    async def close(self) -> None: ...


def malformed(error: GuardError) -> UpstreamError:
    """The error for a reply of the upstream that cannot be read."""
    message = f"the upstream's reply is malformed: {error}; check what --upstream points at"
    return UpstreamError("UNKNOWN", message)


def name_scores(reply: InferReply, model: ModelSpec) -> None:
    """Give the one output of a v1 reply, which has no name, that of the model's scores."""
    if len(reply.outputs) == 1 and reply.outputs[0].name == PREDICTIONS:
        is_own_name = any(output.name == PREDICTIONS for output in model.outputs)
        if not is_own_name:
            reply.outputs[0] = reply.outputs[0]._replace(name=model.scores_output)


def read_scores(reply: InferReply, model: ModelSpec, rows: int | None) -> Array:
    """A reply's scores [rows, scores], or `GuardError` if it has none for each row.

    Without `rows`, the reply's own shape tells how many there are.
    """
    found = [tensor for tensor in reply.outputs if tensor.name == model.scores_output]
    if len(found) != 1:
        names = [tensor.name for tensor in reply.outputs]
        raise GuardError(f"expected the output {model.scores_output!r} once, got {quote(names)}")
    scores = found[0].array()
    if rows is None:
        is_one_row = scores.ndim == 0 or (scores.ndim == 1 and scores_width(model) > 1)
        rows = 1 if is_one_row else len(scores)
    if not scores.size or (rows > 1 and scores.shape[:1] != (rows,)):
        raise GuardError(
            f"expected {rows} rows in {model.scores_output!r}, got shape {list(scores.shape)}"
        )
    scores = scores.reshape(rows, -1)
    return read_all_classes(scores) if found[0].datatype == TEXT else scores


def scores_error(reply: InferReply, model: ModelSpec) -> float:
    """How far each score may have been moved by being printed as text."""
    printed = (each.name for each in reply.outputs if each.datatype == TEXT)
    return PRINTING_ERROR if model.scores_output in printed else 0
