"""A model that runs in the upstream, and is scored here from its replies."""

import asyncio
import logging
import math
from typing import Any

import grpc
import numpy as np
from google.protobuf.message import DecodeError

from guard.backends.upstream import Headers, Upstream, seconds_left
from guard.bundle.folder import Bundle
from guard.detection.coverage import Reason
from guard.detection.detector import Detector
from guard.detection.probes import recover_logits
from guard.detection.verdicts import as_logits, with_uncovered
from guard.errors import UpstreamReplyError, one_line
from guard.metrics import ModelMetrics
from guard.protocol.codec import encode_tensor, encode_typed
from guard.protocol.forwarding import finish_reply, prepare_request, read_scores
from guard.protocol.messages import MODEL_INFER, Message, ModelInferRequest, ModelInferResponse
from guard.server.core.admission import Pace
from guard.server.served import ServedModel
from guard.tensors import Array

log = logging.getLogger(__name__)

_DEFAULT_VERSION = ""
_PROBE_SECONDS = 10
_PATIENCE_SECONDS = 2
_MAX_VERSIONS = 64
# These say nothing of which model the upstream has, only that it cannot answer now.
_NO_VERDICT = frozenset(
    grpc.StatusCode[name]
    for name in ("UNAVAILABLE", "NOT_FOUND", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED", "CANCELLED")
)


class SidecarModel(ServedModel):
    """`bundle` reads only logits. A version's rows are flagged until it has passed the probes."""

    def __init__(
        self,
        name: str,
        bundle: Bundle,
        metrics: ModelMetrics,
        tolerance: float,
        upstream: Upstream,
        probe_headers: Headers,
    ) -> None:
        super().__init__(name, bundle, metrics, tolerance)
        self._upstream, self._probe_headers = upstream, probe_headers
        self._detector, self._pace = Detector(bundle), Pace(serial=False)
        self._passed: dict[str, bool] = {}  # By the version that a request names.
        self._probing: dict[str, asyncio.Task[None]] = {}
        self._changes, self._silent = 0, False
        self.ready = False
        self._detector.detect_from_logits(
            self._probes["input"], self._probes["logits"]
        )  # To warm it up.

    async def infer(self, request: Message, payload: bytes, context: Any, unary: bool) -> bytes:
        model, version, rules = self.manifest.model, request.model_version, self._detector.rules
        forwarded = prepare_request(request, payload, model)
        rule = rules.at(forwarded.eps)
        with self._pace.admitting(forwarded.rows or 1, seconds_left(context)):
            reply = _parse(
                await self._upstream.forward(MODEL_INFER, forwarded.payload, context, unary)
            )

        scores = read_scores(reply, model.scores_output, forwarded.rows)
        logits = recover_logits(scores, model.activation)
        if version not in self._passed and len(self._passed) < _MAX_VERSIONS:
            # It is better to flag a reply than to make it late.
            patience = min(_PATIENCE_SECONDS, (seconds_left(context) or math.inf) / 2)
            await asyncio.wait([self._probe_task(version)], timeout=patience)
        verdicts = self._detector.detect_from_logits(forwarded.batch, as_logits(logits))
        if version not in self._passed:
            verdicts = with_uncovered(verdicts, Reason.UNPROBED_VERSION)
        elif not self._passed[version]:
            verdicts = with_uncovered(verdicts, Reason.STALE_MODEL)
        self.metrics.count_rows(verdicts, self.manifest.eps)
        if self.capture is not None and not isinstance(forwarded.batch, Reason):
            self.capture(forwarded.batch)
        if rule is not rules.calibrated:
            verdicts = rule.applied_to(verdicts)
        return finish_reply(reply, forwarded, verdicts.tensors())

    async def check(self) -> None:
        """Other versions are probed again when they are next asked for."""
        self._passed = {v: passed for v, passed in self._passed.items() if v == _DEFAULT_VERSION}
        await asyncio.shield(self._probe_task(_DEFAULT_VERSION))

    def forget(self) -> None:
        """The upstream may have another model by now."""
        self._passed.clear()
        self._changes += 1

    async def close(self) -> None:
        """Its requests need only the upstream, which outlives it."""

    def _probe_task(self, version: str) -> asyncio.Task[None]:
        """Callers that come meanwhile share it."""
        if version not in self._probing:
            self._probing[version] = task = asyncio.create_task(self._probe(version))
            task.add_done_callback(lambda _: self._probing.pop(version))
        return self._probing[version]

    async def _probe(self, version: str) -> None:
        is_default, changes = version == _DEFAULT_VERSION, self._changes
        try:
            cause = self._mismatch(
                await self._probe_scores(version), self.manifest.model.activation
            )
        except UpstreamReplyError as error:
            cause = str(error)
        except grpc.aio.AioRpcError as error:
            cause = f"the probes got {error.code().name}: {one_line(error.details())[:500]}"
            if error.code() in _NO_VERDICT:
                if is_default:
                    self._set_silent(error.code(), cause)
                return
        if changes != self._changes:  # The answers may be the last model's.
            await self._probe(version)
            return
        self._passed[version] = cause is None
        if is_default:
            self._set_silent(None, None)
            self._set_stale(cause)
        elif cause is not None:
            fields = {"model": self.name, "version": version[:100], "cause": cause}
            log.warning("this version is not the calibrated one, so it is flagged", extra=fields)

    def _set_silent(self, code: grpc.StatusCode | None, cause: str | None) -> None:
        """An upstream that is only busy stays as ready as it was."""
        if code is None:
            if self._silent:
                log.info("the upstream answers", extra={"model": self.name})
            self.ready = True
        else:
            if not self._silent:
                log.warning(
                    "the upstream does not answer", extra={"model": self.name, "cause": cause}
                )
            self.ready &= code not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.NOT_FOUND)
        self._silent = code is not None

    async def _probe_scores(self, version: str) -> Array:
        """In batches of the size that the model is sure to take."""
        inputs, size = self._probes["input"], self.manifest.model.fixed_batch or 1
        batches = np.resize(inputs, (-(-len(inputs) // size), size, *inputs.shape[1:]))
        try:
            parts = [await self._ask(version, batch, raw=True) for batch in batches]
        except grpc.aio.AioRpcError as error:
            if error.code() in _NO_VERDICT or inputs.dtype == np.float16:
                raise
            parts = [await self._ask(version, batch, raw=False) for batch in batches]
        if len({part.shape for part in parts}) > 1:
            raise UpstreamReplyError("the upstream's replies to the probes differ in shape")
        return np.concatenate(parts)[: len(inputs)]

    async def _ask(self, version: str, batch: Array, raw: bool) -> Array:
        model = self.manifest.model
        request = ModelInferRequest(model_name=self.name, model_version=version, id="guard-probe")
        for name, array in model.input_map.inputs(model.input, batch).items():
            if raw:
                encode_tensor(request.inputs, request.raw_input_contents, name, array)
            else:
                encode_typed(request.inputs, name, array)
        payload = request.SerializeToString()
        reply = await self._upstream.ask(MODEL_INFER, payload, _PROBE_SECONDS, self._probe_headers)
        return read_scores(_parse(reply), model.scores_output, len(batch))


def _parse(payload: bytes) -> Message:
    try:
        return ModelInferResponse.FromString(payload)
    except DecodeError as error:
        raise UpstreamReplyError(
            "the upstream's reply is not a ModelInferResponse; check what --upstream points at"
        ) from error
