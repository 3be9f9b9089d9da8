"""A model that runs in this process."""

import asyncio
from typing import Any, NamedTuple

from guard.backends.upstream import seconds_left
from guard.bundle.folder import Bundle
from guard.detection.coverage import Reason
from guard.detection.verdicts import Verdicts, with_uncovered
from guard.metrics import ModelMetrics
from guard.predictor import Predictor
from guard.protocol.inference import Raw, ReplyWriter, check_version, read_request, to_raw
from guard.protocol.messages import Message
from guard.server.core.admission import Pace
from guard.server.core.batching import Batcher
from guard.server.served import ServedModel
from guard.tensors import Array


class _Scored(NamedTuple):
    verdicts: Verdicts
    raw: Raw  # Made once for the whole batch.


class EmbeddedModel(ServedModel):
    ready = True

    def __init__(
        self,
        name: str,
        bundle: Bundle,
        metrics: ModelMetrics,
        tolerance: float,
        predictor: Predictor,
    ) -> None:
        super().__init__(name, bundle, metrics, tolerance)
        self._predictor, self._pace = predictor, Pace(serial=True)
        self._replies = ReplyWriter(name, self.manifest.model)
        self._batcher = Batcher(self._score, self._count)

    async def infer(self, request: Message, payload: bytes, context: Any, unary: bool) -> bytes:
        check_version(self.name, request.model_version)
        batch, outputs, eps = read_request(request, self.manifest.model)
        self._predictor.check(batch)
        rules = self._predictor.rules
        rows = len(batch)
        rule = rules.at(eps)
        with self._pace.admitting(rows, seconds_left(context)):
            (verdicts, raw), start = await self._batcher.submit(batch)
        if rule is not rules.calibrated:
            own = {name: array[start : start + rows] for name, array in verdicts.tensors().items()}
            raw, start = to_raw(rule.applied_to(Verdicts.from_tensors(own)).tensors()), 0
        return self._replies.write(request.id, outputs, raw, start, rows)

    async def check(self) -> None:
        """The hash vouches for the file. This catches a runtime or a device that computes amiss."""
        logits = await asyncio.to_thread(self._predictor.logits, self._probes["input"])
        self._set_stale(self._mismatch(logits, "none"))

    async def close(self) -> None:
        await self._batcher.close()
        del self._batcher  # It refers back to us, which would keep the weights in memory.

    def _score(self, batch: Array) -> _Scored:
        verdicts = self._predictor.predict(batch)
        if self.capture is not None:
            self.capture(batch)
        if self.stale:
            verdicts = with_uncovered(verdicts, Reason.STALE_MODEL)
        return _Scored(verdicts, to_raw(verdicts.tensors()))

    def _count(self, scored: _Scored) -> None:
        """At the calibrated eps, whichever a caller asks for."""
        self.metrics.count_rows(scored.verdicts, self.manifest.eps)
