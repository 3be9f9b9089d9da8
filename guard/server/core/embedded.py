"""The runner of an embedded model: one that runs in this process, from its bundle."""

import asyncio
import time
from functools import cached_property, partial

import numpy as np

from guard.detection.coverage import Reason
from guard.detection.probes import StoredProbes
from guard.detection.verdict_rows import concatenate, take
from guard.detection.verdicts import GUARD_OUTPUTS, Verdicts, guard_outputs, with_uncovered
from guard.errors import GuardError, UnknownModelError, quote
from guard.predictor import Predictor
from guard.protocol.infer_types import (
    MODEL_VERSION,
    NO_PARAMETERS,
    InferReply,
    InferRequest,
    Tensor,
)
from guard.server.core.admission import QueueDelay
from guard.server.core.batching import Batcher
from guard.server.core.deadlines import by_deadline, check_deadline
from guard.server.core.inputs import Inputs
from guard.server.core.memory import COPIES
from guard.server.core.proving import ProofScheduler, Scored
from guard.server.core.request_options import TOP_CLASSES, RequestOptions
from guard.server.core.runner import Answer, OnScored, Staleness, as_tensors
from guard.server.core.top_classes import column_names, top_classes
from guard.tensors import DATATYPES, TEXT, Array


class EmbeddedRunner:
    """The `ModelRunner` that batches requests for a `Predictor`."""

    ready = True

    def __init__(
        self, name: str, predictor: Predictor, probes: StoredProbes, record: OnScored
    ) -> None:
        model = predictor.manifest.model
        self.rules = predictor.rules
        self.proofs = predictor.proofs
        self.scheduler = ProofScheduler(self.proofs, self.rules.calibrated)
        self._name = name
        self._record = record
        self._predictor = predictor
        self._probes = probes
        self.inputs = Inputs(predictor.manifest)
        self._outputs = {spec.name: spec for spec in model.outputs}
        replied = (*model.outputs, *guard_outputs(model))
        self._reply_bytes = COPIES * sum(spec.row_bytes for spec in replied)
        self._column_names = column_names(predictor.manifest)
        self._staleness = Staleness(name)
        self.queue_delay = QueueDelay(serial=True)
        self._slicer = _Slicer()
        score = partial(_score, predictor, self.scheduler, self._staleness)
        self._batcher = Batcher(score, partial(_count, record))

    @property
    def stale(self) -> bool:
        return self._staleness.stale

    async def answer(self, request: InferRequest, options: RequestOptions) -> Answer:
        request = self.inputs.from_records(request)
        batch = self._read(request)
        if len(batch) <= self._batcher.chunk_rows:
            verdicts, start = await self._submit(batch, request.deadline)
        else:
            verdicts, start = await self._in_chunks(batch, request.deadline), 0
        rows = slice(start, start + len(batch))
        ours = self._slicer.tensors(verdicts, rows)
        outputs = [ours.pop(name) for name in self._outputs]
        reply = InferReply(self._name, outputs, MODEL_VERSION, request.id)
        return Answer(request, reply, ours, verdicts, rows, batch)

    async def run(self, request: InferRequest) -> InferReply:
        chunks = self._plain.in_chunks(self._read(self.inputs.from_records(request)))
        parts = [{n: outputs[n][rows] for n in self._outputs} async for outputs, rows in chunks]
        tensors = [Tensor.of(n, np.concatenate([p[n] for p in parts])) for n in self._outputs]
        return InferReply(self._name, tensors, MODEL_VERSION, request.id)

    def top_classes(self, output: Tensor, count: int) -> Tensor:
        return top_classes(output, count, self._column_names.get(output.name))

    async def check(self) -> None:
        """Run the bundle's stored probes, and set `stale` if their logits have moved.

        The hash vouches for the model's file. This catches a runtime or a device that miscomputes.
        """
        self._staleness.set(await asyncio.to_thread(self._probes.mismatch, self._predictor.logits))

    def forget(self) -> None:
        """Do nothing: an embedded model changes only by a reload, which makes a new runner."""

    async def close(self) -> None:
        await self._batcher.close()
        if "_plain" in vars(self):
            await self._plain.close()

    @cached_property
    def _plain(self) -> Batcher[dict[str, Array]]:
        """The queue of rows that come to this model as another's fallback, and get no verdicts."""
        return Batcher(self._predictor.outputs, lambda _: None)

    def _read(self, request: InferRequest) -> Array:
        """A request's rows, checked so that a bad request never harms the batch it would join."""
        check_version(self._name, request.model_version)
        for part in (request, *request.inputs, *request.outputs):
            for key in part.parameters:  # type: ignore[attr-defined]
                if key.startswith("shared_memory_"):
                    raise GuardError(f"the parameter {quote(key)} is not supported; leave it out")
        for output in request.outputs:
            if output.name not in self._outputs:
                offered = [*self._outputs, *(spec.name for spec in GUARD_OUTPUTS)]
                raise GuardError(f"expected outputs among {offered}, got {quote(output.name)}")
            if output.parameters.get(TOP_CLASSES) and self._outputs[output.name].datatype == TEXT:
                raise GuardError(
                    f"{output.name!r} is text, so it has no {TOP_CLASSES}; leave it out"
                )
        batch = self.inputs.read_strictly(request)
        self._predictor.check(batch)
        request.reserve(len(batch) * self._reply_bytes)
        return batch

    async def _submit(
        self, batch: Array, deadline: float | None, is_admitted: bool = False
    ) -> tuple[Verdicts, int]:
        """Queue rows. Returns final verdicts, already counted, and the rows' offset in them."""
        seconds_left = None if deadline is None or is_admitted else deadline - time.monotonic()
        ticket = self.queue_delay.enter(len(batch), seconds_left)
        answered = False
        try:
            pending = self._batcher.submit(batch)
            # With nothing ahead of it, it runs at once, and a timer could not stop it.
            needs_no_timer = deadline is None or ticket.was_idle
            scored, start = await (pending if needs_no_timer else by_deadline(pending, deadline))
            answered = True
        finally:
            self.queue_delay.leave(len(batch), ticket, answered)
        if scored.search is None:
            return scored.verdicts, start
        verdicts = await self.scheduler.final(scored, slice(start, start + len(batch)), deadline)
        self._record(batch, verdicts)
        return verdicts, 0

    async def _in_chunks(self, batch: Array, deadline: float | None) -> Verdicts:
        """Score a long request in chunks, so that it can be stopped and others get a turn."""
        parts = []
        done = 0
        while done < len(batch):
            check_deadline(deadline)
            chunk = batch[done : done + self._batcher.chunk_rows]
            verdicts, start = await self._submit(chunk, deadline, is_admitted=done > 0)
            parts.append(take(verdicts, slice(start, start + len(chunk))))
            done += len(chunk)
        return concatenate(parts)


class _Slicer:
    """Cuts each request's outputs from a batch's verdicts, as tensors.

    A batch's requests come one after another, so it is turned into bytes once for them all.
    """

    def __init__(self) -> None:
        self._verdicts: Verdicts | None = None
        self._columns: list[tuple[str, str, tuple[int, ...], bytes, int]] = []

    def tensors(self, verdicts: Verdicts, rows: slice) -> dict[str, Tensor]:
        start, stop = rows.start, rows.stop
        if verdicts is not self._verdicts:
            if stop - start == len(verdicts.brittle):
                return as_tensors(verdicts)
            arrays = verdicts.tensors().items()
            if any(array.dtype.hasobject for _, array in arrays):
                return {name: Tensor.of(name, array[rows]) for name, array in arrays}
            self._verdicts = verdicts
            self._columns = [
                (name, DATATYPES[a.dtype], a.shape[1:], a.tobytes(), a.nbytes // len(a))
                for name, a in arrays
            ]
        count, tensors = (stop - start,), {}
        for name, kind, shape, raw, size in self._columns:
            fields = name, kind, count + shape, raw[start * size : stop * size], NO_PARAMETERS, None
            tensors[name] = tuple.__new__(Tensor, fields)  # Its constructor takes twice as long.
        return tensors


def _score(
    predictor: Predictor, scheduler: ProofScheduler, staleness: Staleness, batch: Array
) -> Scored:
    """Score a batch.

    As a method, it would make a cycle through the batcher that kept a replaced model in memory.
    """
    verdicts = predictor.estimate(batch)
    if staleness.stale:
        verdicts = with_uncovered(verdicts, Reason.STALE_MODEL)
    if predictor.proofs.set_the_flag:
        return scheduler.first_slice(batch, verdicts)
    return Scored(batch, verdicts)


def _count(record: OnScored, scored: Scored) -> None:
    """Count a batch's rows. If proofs are unfinished, each request counts its own rows later."""
    if scored.search is None:
        record(scored.batch, scored.verdicts)


def check_version(name: str, version: str) -> None:
    if version and version != MODEL_VERSION:
        raise UnknownModelError(
            f"model {name!r}: expected version {MODEL_VERSION!r} or none, got {quote(version)}"
        )
