"""What both kinds of runner share: the model runs in this process, or in an upstream."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol, TypeAlias

from guard.detection.proofs import Proofs
from guard.detection.rules import Rules
from guard.detection.verdict_rows import take
from guard.detection.verdicts import Verdicts
from guard.protocol.infer_types import InferReply, InferRequest, Tensor
from guard.server.core.admission import QueueDelay
from guard.server.core.inputs import Inputs
from guard.server.core.proving import ProofScheduler
from guard.server.core.request_options import RequestOptions
from guard.tensors import Array

# Called with each scored batch and its verdicts. The batch is None if it could not be read.
OnScored: TypeAlias = Callable[[Array | None, Verdicts], None]
log = logging.getLogger(__name__)


@dataclass(slots=True)
class Answer:
    """The model's reply to a request, and the verdicts on its rows at the calibrated eps."""

    request: InferRequest  # As the model got it.
    reply: InferReply
    ours: dict[str, Tensor]  # The verdicts, as outputs.
    shared: Verdicts  # Of the whole batch, in which the request has these `rows`.
    rows: slice
    batch: Array | None  # The request's own, where it could be read.
    converted: InferRequest | None = None  # Where a sidecar has read records that it passed on.

    @property
    def own_request(self) -> InferRequest:
        """The request with the inputs of the bundle's own model, by their names and types."""
        return self.converted or self.request

    def verdicts(self) -> Verdicts:
        """One request's verdicts, without the model's outputs."""
        return take(replace(self.shared, outputs={}), self.rows)


def as_tensors(verdicts: Verdicts) -> dict[str, Tensor]:
    """The outputs that verdicts hold, as tensors by name."""
    arrays = verdicts.tensors()
    return dict(zip(arrays, map(Tensor.of, arrays, arrays.values())))  # noqa: B905


class Staleness:
    """Whether a model has stopped giving the calibrated logits. Each change is logged.

    While a model is stale, every row is flagged as uncovered. The server stays ready, and recovers
    by itself once the model passes its probes again.
    """

    def __init__(self, model: str) -> None:
        self._model = model
        self.stale = False

    def set(self, cause: str | None) -> None:
        """Record why the model is stale, or with None that it is not."""
        if cause is not None and not self.stale:
            message = "the calibration is stale, so every row is flagged"
            log.error(message, extra={"model": self._model, "cause": cause})
        elif cause is None and self.stale:
            log.info("the model passes its probes again", extra={"model": self._model})
        self.stale = cause is not None


class ModelRunner(Protocol):
    """Runs a served model and scores its rows."""

    inputs: Inputs
    rules: Rules
    proofs: Proofs
    scheduler: ProofScheduler
    queue_delay: QueueDelay

    @property
    def ready(self) -> bool: ...

    @property
    def stale(self) -> bool: ...

    async def answer(self, request: InferRequest, options: RequestOptions) -> Answer:
        """Run the model and score its rows. `request` holds nothing of the guard's."""

    async def run(self, request: InferRequest) -> InferReply:
        """The model's outputs alone, as another model's fallback. Nothing is scored or counted."""

    def top_classes(self, output: Tensor, count: int) -> Tensor:
        """An output of `answer`, as a caller gets it who asked for that many classes."""

    async def check(self) -> None:
        """Send the probes, and set `stale` and `ready`."""

    def forget(self) -> None:
        """Discard what the probes have shown, since the model may have been replaced."""

    async def close(self) -> None:
        """Stop, and let the requests that were taken finish."""
