"""The runner of a sidecar: the model runs in the upstream, and is scored here from its replies.

Whatever the upstream would answer is answered, and what we cannot judge is uncovered. So a request
with NaN, another shape or another held value is forwarded all the same, and a reply without scores
for each row passes. Only the guard's own parameters and outputs are taken out of a request.

`versions` probes the upstream, and `reply_checks` compares its replies with the bundle's copy.
"""

import asyncio
from dataclasses import replace
from functools import partial

import numpy as np

from guard.bundle.folder import Bundle
from guard.bundle.manifest import ModelSpec
from guard.detection.activations import scores_width
from guard.detection.coverage import Reason
from guard.detection.detector import Detector
from guard.detection.model_copy import ModelCopy
from guard.detection.proofs import Proofs
from guard.detection.verdict_rows import concatenate
from guard.detection.verdicts import (
    NO_PREDICTION,
    VERIFICATION_OUTPUTS,
    Verdicts,
)
from guard.errors import GuardError, UpstreamError
from guard.protocol.infer_types import InferReply, InferRequest, RequestedOutput, Tensor
from guard.server.core.admission import QueueDelay
from guard.server.core.batching import INLINE_SECONDS, Batcher
from guard.server.core.deadlines import by_deadline, check_deadline
from guard.server.core.inputs import Inputs, guess_rows
from guard.server.core.probing import Prober
from guard.server.core.proving import ProofScheduler, Scored
from guard.server.core.reply_checks import Checked, ReplyChecks
from guard.server.core.request_options import TOP_CLASSES, RequestOptions
from guard.server.core.runner import Answer, OnScored, as_tensors
from guard.server.core.top_classes import first_classes
from guard.server.core.upstream import Upstream, name_scores, read_scores, scores_error
from guard.server.core.versions import Versions
from guard.tensors import TEXT, Array

# Triton's and MLServer's, which change nothing that a model computes.
_HARMLESS_PARAMETERS = frozenset(("timeout", "priority", "content_type"))


def check_has_scores(name: str, model: ModelSpec) -> None:
    """Refuse a model whose replies show no scores, since a sidecar has nothing else to read."""
    if all(output.name != model.scores_output for output in model.outputs):
        raise GuardError(
            f"model {name!r} gives only its class, and a sidecar needs the scores; serve it "
            "without --upstream, or export it with its scores and calibrate that"
        )


class SidecarRunner:
    """The `ModelRunner` that forwards requests to an upstream.

    `bundle` is from `for_sidecar`. `acts` says that flagged rows are rejected or replaced.
    """

    def __init__(
        self,
        name: str,
        bundle: Bundle,
        copy: ModelCopy,
        record: OnScored,
        upstream: Upstream,
        prober: Prober,
        acts: bool,
    ) -> None:
        self._name = name
        self.manifest = bundle.manifest
        self._model = bundle.manifest.model
        self._detector = Detector(bundle)
        self.rules = self._detector.rules
        self.proofs = Proofs(bundle, copy.graph)
        self.scheduler = ProofScheduler(self.proofs, self.rules.calibrated)
        self.copy = copy
        self._record = record
        self._upstream = upstream
        self._prober = prober
        self._acts = acts
        self.inputs = Inputs(bundle.manifest)
        self.queue_delay = QueueDelay(serial=False)
        self._versions = Versions(name, copy, prober, acts)
        self._checks = ReplyChecks(copy, acts)
        score = partial(_score, self._model, self._detector, self.scheduler)
        self._batcher = Batcher(score, lambda _: None)

    def warm_up(self) -> None:
        rows, logits = self.copy.probes[:1], self.copy.probe_outputs.logits[:1]
        reasons = self._detector.coverage.reasons(rows)
        verdicts = self._detector.detect_from_logits(logits, reasons)
        if self.proofs.set_the_flag:
            self.proofs.verified(rows, verdicts, self.rules.calibrated)

    @property
    def ready(self) -> bool:
        return self._versions.ready

    @property
    def stale(self) -> bool:
        return self._versions.staleness.stale

    async def found(self) -> bool:
        """Whether the upstream answers under this model's name."""
        return await self._versions.found()

    async def answer(self, request: InferRequest, options: RequestOptions) -> Answer:
        if self._acts:
            _refuse_shared_memory(request)
        batch, rows, own = self.inputs.read_leniently(request)
        ticket, answered = self.queue_delay.enter(rows or 1, request.seconds_left()), False
        try:
            request, reply = await self._forward(request, options)
            answered = True
        finally:
            self.queue_delay.leave(rows or 1, ticket, answered)
        name_scores(reply, self._model)
        try:
            scores = read_scores(reply, self._model, rows)
        except GuardError:
            verdicts = self._unreadable(rows or guess_rows(request))
        else:
            verdicts = await self._score_reply(request, options, batch, reply, scores)
        read = None if isinstance(batch, Reason) else batch
        self._record(read, verdicts)
        every = slice(0, len(verdicts))
        return Answer(request, reply, as_tensors(verdicts), verdicts, every, read, own)

    async def run(self, request: InferRequest) -> InferReply:
        return await self._upstream.infer(request)

    def top_classes(self, output: Tensor, count: int) -> Tensor:
        """The first `count` of the upstream's own ranking, with its labels or none.

        An upstream that cannot rank has sent numbers, which pass as they are.
        """
        return first_classes(output, count) if output.datatype == TEXT else output

    async def check(self) -> None:
        await self._versions.check()

    def forget(self) -> None:
        self._versions.forget()

    async def close(self) -> None:
        """Stop probing. Requests in flight need only the upstream, which stays open."""
        self._versions.close()

    async def _score_reply(
        self,
        request: InferRequest,
        options: RequestOptions,
        batch: Array | Reason,
        reply: InferReply,
        scores: Array,
    ) -> Verdicts:
        """The verdicts on a reply, once its version is probed and its rows are checked."""
        versions, version = self._versions, reply.model_version or request.model_version
        await versions.ensure_probed(version, request)
        error = max(versions.error(version), scores_error(reply, self._model))
        if isinstance(batch, Reason):
            return self._detector.detect_from_logits(self._checks.recovered(scores, error), batch)

        reasons = self._detector.coverage.reasons(batch)
        rows = np.arange(len(batch)) if reasons is None else np.flatnonzero(reasons == 0)
        of_the_model = versions.reason(version)
        if of_the_model is not None and self._model.activation != "other":
            rows = rows[:0]
        elif not (self._checks.checks_every_row or self._needs_the_copy(request, options)):
            rows = self._checks.sample(rows, request.seconds_left())
        checking = self._checks.check(batch, scores, error, rows)
        if request.deadline is None or len(rows) * self.copy.seconds <= INLINE_SECONDS:
            checked = await checking
        else:
            checked = await by_deadline(asyncio.create_task(checking), request.deadline)
        if of_the_model is None and len(checked.past_rounding):
            await versions.replay(version, request, batch[checked.past_rounding])
            if versions.reason(version) is Reason.STALE_MODEL:
                of_the_model = Reason.STALE_MODEL
        reasons = _with_mismatches(reasons, of_the_model, checked)
        if not self.proofs.set_the_flag or checked.logits.shape[1] != self._model.classes:
            return self._detector.detect_from_logits(checked.logits, reasons)
        chunks = self._batcher.in_chunks(_side_by_side(batch, checked.logits, reasons))
        parts: list[Verdicts] = []
        async for scored, own in chunks:
            if parts:
                check_deadline(request.deadline)
            parts.append(await self.scheduler.final(scored, own, request.deadline))
        return parts[0] if len(parts) == 1 else concatenate(parts)

    def _needs_the_copy(self, request: InferRequest, options: RequestOptions) -> bool:
        """Whether every row must be checked against the copy, whatever that costs.

        Proofs are about the copy, and some scores do not give the logits back. The probes also do
        not vouch for what a request may choose beside its rows, which would be a way around an
        action. Headers are not looked at: if one routes to another model that states no other
        version, that shows only in the sample.
        """
        if self.proofs.set_the_flag or self._model.activation == "other":
            return True
        if any(name in VERIFICATION_OUTPUTS for name in (*options.named, *options.extra)):
            return True
        if request.has_other_fields or request.model_name != self._name:
            return True
        parameters = (request.parameters, *(each.parameters for each in request.inputs))
        return self._acts and (
            not all(map(_HARMLESS_PARAMETERS.issuperset, parameters))
            or not self.inputs.knows(request.inputs)
        )

    async def _forward(
        self, request: InferRequest, options: RequestOptions
    ) -> tuple[InferRequest, InferReply]:
        """Call the upstream for the scores of every class, and whatever the caller named."""
        name = self._model.scores_output
        typed = bool(request.images) and self._prober.needs_typed  # We made that tensor.
        if name in options.top_classes:
            every = {TOP_CLASSES: max(options.top_classes[name], scores_width(self._model))}
            outputs = [
                each._replace(parameters={**each.parameters, **every})
                if each.name == name
                else each
                for each in request.outputs
            ]
        elif options.named and name not in options.named:
            outputs = [*request.outputs, RequestedOutput(name)]
        else:
            return request, await self._upstream.infer(request, typed=typed)
        widened = replace(request, outputs=outputs, edited=True)
        try:
            return widened, await self._upstream.infer(widened, typed=typed)
        except UpstreamError as error:
            if error.code != "INVALID_ARGUMENT":
                raise
        # It may be our addition that it refuses.
        return request, await self._upstream.infer(replace(request, edited=True), typed=typed)

    def _unreadable(self, rows: int) -> Verdicts:
        """Uncovered verdicts without a prediction, for a reply that has no scores."""
        logits: Array = np.zeros((rows, self._model.classes), np.float32)
        verdicts = self._detector.detect_from_logits(logits, Reason.UNREADABLE)
        return replace(verdicts, prediction=np.full_like(verdicts.prediction, NO_PREDICTION))


def _refuse_shared_memory(request: InferRequest) -> None:
    """Refuse an output in shared memory, where the upstream would write before we could act."""
    for output in request.outputs:
        if any(key.startswith("shared_memory_") for key in output.parameters):
            raise GuardError(
                "an output in shared memory would get past --on-brittle; ask for it in the reply"
            )


def _with_mismatches(
    reasons: Array | None, of_the_model: Reason | None, checked: Checked
) -> Array | None:
    """Why each row is uncovered: its own reason, or else the model's, or else its reply's."""
    if of_the_model is None and not len(checked.mismatched):
        return reasons
    found = np.full(len(checked.logits), of_the_model or 0, np.uint8)
    found[checked.mismatched] = of_the_model or Reason.REPLY_MISMATCH
    return found if reasons is None else np.where(reasons, reasons, found)


def _side_by_side(batch: Array, logits: Array, reasons: Array | None) -> Array:
    """Rows, their logits and their reasons as one array, which can join a batch."""
    reasons = np.zeros(len(batch), np.uint8) if reasons is None else reasons
    return np.hstack([batch.reshape(len(batch), -1), logits, reasons[:, None]])


def _score(model: ModelSpec, detector: Detector, scheduler: ProofScheduler, rows: Array) -> Scored:
    """Score the rows that `_side_by_side` has packed, with the verified scorer.

    As a method, it would make a cycle through the batcher that kept a replaced model in memory.
    """
    flat, logits, reasons = np.hsplit(rows, [-model.classes - 1, -1])
    batch = flat.reshape(len(rows), *model.input.row_shape).astype(model.input.dtype)
    uncovered = reasons[:, 0].astype(np.uint8) if reasons.any() else None
    verdicts = detector.detect_from_logits(logits.astype(np.float32), uncovered)
    return scheduler.first_slice(batch, verdicts)
