"""A model that runs in the upstream, and is scored here from its replies.

Whatever the upstream would answer is answered. What we cannot judge is uncovered.
"""

from dataclasses import replace

import numpy as np

from guard.bundle.folder import Bundle
from guard.detection.coverage import Reason
from guard.detection.detector import Detector
from guard.detection.probes import Probes, recover_logits
from guard.detection.verdicts import NO_PREDICTION, Verdicts, as_logits, with_uncovered
from guard.errors import GuardError, UpstreamError
from guard.protocol.values import (
    Headers,
    InferReply,
    InferRequest,
    RequestedOutput,
    Tensor,
)
from guard.server.core.admission import Pace
from guard.server.core.asked import TOP_CLASSES, Asked
from guard.server.core.batching import Batcher
from guard.server.core.bundle_copy import BundleCopy, side_by_side
from guard.server.core.inputs import Inputs, guess_rows
from guard.server.core.probing import Prober, Versions
from guard.server.core.runner import Answer, Record, as_tensors, concatenate, take
from guard.server.core.scores import name_scores, read_scores, scores_width
from guard.server.core.top_classes import first_classes
from guard.server.core.upstream import Upstream
from guard.tensors import TEXT, Array


class SidecarRunner:
    """`bundle` is from `for_sidecar`."""

    def __init__(
        self,
        name: str,
        bundle: Bundle,
        probes: Probes,
        record: Record,
        upstream: Upstream,
        probe_headers: Headers,
    ) -> None:
        self._model = bundle.manifest.model
        if all(output.name != self._model.scores_output for output in self._model.outputs):
            raise GuardError(
                f"model {name!r} gives only its class, and a sidecar needs the scores; serve it "
                "without --upstream, or export it with its scores and calibrate that"
            )
        self._detector = Detector(bundle)
        self.rules = self._detector.rules
        self._probes = probes
        self._record = record
        self._upstream = upstream
        self._inputs = Inputs(self._model)
        self._pace = Pace(serial=False)
        self._versions = Versions(name, Prober(name, self._model, probes, upstream, probe_headers))
        self._copy = BundleCopy(bundle, self._detector, probes)
        self.proofs = self._copy.proofs
        self._proving = Batcher(self._copy.verdicts, lambda _: None)

    def warm_up(self) -> None:
        probes = self._probes
        self._detector.detect_from_logits(probes.inputs, probes.logits)
        if self._copy.judges_every_row:
            self._copy.verdicts(side_by_side(probes.inputs, probes.shown))

    @property
    def ready(self) -> bool:
        return self._versions.ready

    @property
    def stale(self) -> bool:
        return self._versions.staleness.stale

    async def answer(self, request: InferRequest, asked: Asked) -> Answer:
        batch, rows = self._inputs.loosely(request.inputs)
        with self._pace.admitting(rows or 1, request.seconds_left()):
            request, reply = await self._forward(request, asked)
        name_scores(reply, self._model)
        logits = None
        try:
            scores = read_scores(reply, self._model, rows)
        except GuardError:
            verdicts = self._unjudged(rows or guess_rows(request))
        else:
            logits = as_logits(recover_logits(scores, self._model.activation))
            verdicts = await self._detect(batch, logits)
            verdicts = with_uncovered(verdicts, await self._versions.reason(request, reply))
        read = None if isinstance(batch, Reason) else batch
        self._record(read, verdicts)
        every = slice(0, len(verdicts))
        return Answer(request, reply, as_tensors(verdicts), verdicts, every, read, logits)

    async def run(self, request: InferRequest) -> InferReply:
        return await self._upstream.infer(request)

    def same_model(self, batch: Array, replied: Array | None, verdicts: Verdicts) -> Array:
        return self._copy.same_model(batch, replied, verdicts)

    def top_classes(self, output: Tensor, count: int) -> Tensor:
        """An upstream that knows no such thing has sent numbers, as it would have."""
        return first_classes(output, count) if output.datatype == TEXT else output

    async def check(self) -> None:
        await self._versions.check()

    def forget(self) -> None:
        self._versions.forget()

    async def close(self) -> None:
        """Stop probing. Requests in flight need only the upstream, which stays open."""
        self._versions.stop()

    async def _detect(self, batch: Array | Reason, logits: Array) -> Verdicts:
        fits = logits.shape[1] == self._model.classes
        if isinstance(batch, Reason) or not (self._copy.judges_every_row and fits):
            return self._detector.detect_from_logits(batch, logits)
        rows = side_by_side(batch, logits)
        parts = []
        while len(rows):
            chunk, rows = np.split(rows, [self._proving.chunk_rows])
            verdicts, start = await self._proving.submit(chunk)
            parts.append(take(verdicts, slice(start, start + len(chunk))))
        return parts[0] if len(parts) == 1 else concatenate(parts)

    async def _forward(
        self, request: InferRequest, asked: Asked
    ) -> tuple[InferRequest, InferReply]:
        """Ask for the scores of every class, along with whatever the caller named."""
        name = self._model.scores_output
        if name in asked.top_classes:
            every = {TOP_CLASSES: max(asked.top_classes[name], scores_width(self._model))}
            outputs = [
                each._replace(parameters={**each.parameters, **every})
                if each.name == name
                else each
                for each in request.outputs
            ]
        elif asked.named and name not in asked.named:
            outputs = [*request.outputs, RequestedOutput(name)]
        else:
            return request, await self._upstream.infer(request)
        widened = replace(request, outputs=outputs, edited=True)
        try:
            return widened, await self._upstream.infer(widened)
        except UpstreamError as error:
            if error.code != "INVALID_ARGUMENT":
                raise
        # It may be our addition that it refuses.
        return request, await self._upstream.infer(replace(request, edited=True))

    def _unjudged(self, rows: int) -> Verdicts:
        logits: Array = np.zeros((rows, self._probes.logits.shape[1]), np.float32)
        verdicts = self._detector.detect_from_logits(Reason.UNREADABLE, logits)
        return replace(verdicts, prediction=np.full_like(verdicts.prediction, NO_PREDICTION))
