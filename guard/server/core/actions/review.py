"""The action behind --review-log and --review-inputs: flagged rows go to a thread that writes them.

No request waits for that thread, and nothing that happens there fails one.
"""

import logging
import re
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Protocol

import numpy as np

from guard.bundle.manifest import Manifest
from guard.capture.review import Record, ReviewHeader
from guard.capture.store import DISK_FULL
from guard.detection.coverage import Reason
from guard.detection.proofs import has_reasons
from guard.detection.verdict_rows import take
from guard.detection.verdicts import NO_PREDICTION, Verdicts
from guard.errors import GuardError
from guard.metrics import ModelMetrics
from guard.protocol.infer_types import Headers
from guard.server.core.actions.review_reasons import ReasonFinder, Reasons
from guard.server.core.runner import Answer, ModelRunner
from guard.tensors import TensorSpec

log = logging.getLogger(__name__)

_FLUSH_SECONDS = 0.25
_STOP_SECONDS = 3.0  # A disk that hangs must not keep the server from stopping.
_MAX_WAITING_BYTES = 64 << 20
_SHARE_OF_MEMORY = 0.05  # Of the memory limit. It comes from the slack that requests leave.
_BYTES_A_ROW = 320  # Beside its logits and its input.
_COPIES_FOR_REASONS = 4  # Of a row: itself and its example, alone and joined with others.
_MAX_ID_LENGTH = 1024
# Of W3C Trace Context: the version, the trace, the parent and the flags. An id of zeros is none.
_TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}\b")


@dataclass(frozen=True)
class Flagged:
    """The flagged rows of one request. `verdicts` and `inputs` have those rows alone."""

    review: "Review"
    time: float
    id: str
    trace_id: str | None
    rows: list[int]
    verdicts: Verdicts
    inputs: Sequence[Any]  # What the destination took of each.
    size: int  # In bytes of memory.
    reasons: Reasons | None  # Where the rows are a table's, and the bundle has examples.

    def records(self) -> Iterator[Record]:
        header, verdicts = self.review.header, self.verdicts
        when = datetime.fromtimestamp(self.time, UTC).isoformat(timespec="milliseconds")
        rivals = None if verdicts.logits is None else header.decision.rivals(verdicts.logits)
        names = {} if self.reasons is None else self.reasons.names
        for place, row in enumerate(self.rows):
            reason = 0 if verdicts.why_uncovered is None else int(verdicts.why_uncovered[place])
            prediction = verdicts.prediction[place].tolist()
            rival = None if rivals is None or reason else rivals[place].tolist()
            is_unknown = reason and np.min(prediction) == NO_PREDICTION
            yield Record(
                time=when,
                model=header.model,
                calibration_id=header.calibration_id,
                id=self.id,
                row=row,
                prediction=prediction,
                brittle=bool(verdicts.brittle[place]),
                margin=float(verdicts.margin[place]),
                risk=float(verdicts.risk[place]),
                logit_margin=float(verdicts.logit_margin[place]),
                uncovered=bool(verdicts.uncovered[place]),
                reason=Reason(reason).label if reason else None,
                class_name=None if is_unknown else header.name(prediction),
                rival=None if rival is None else header.name(rival),
                trace_id=self.trace_id,
                reasons=names.get(place),
            )


class Destination(Protocol):
    """Where flagged rows are written."""

    flag: str
    remedy: str  # What to tell the user if it cannot be written at all.

    def open(self) -> None:
        """Check at the start that it can be written, or raise `OSError`."""

    def counts(self, metrics: ModelMetrics) -> dict[str, int]:
        """The counters of a model's rows, by their outcome at this destination."""

    def inputs(self, answer: Answer, rows: list[int]) -> tuple[Sequence[Any], int]:
        """A copy of what is kept of those rows, and its size in bytes. Runs on the event loop."""

    def write(self, requests: Sequence[Flagged]) -> OSError | None:
        """Write the rows, count their outcomes, and return any failure. Runs on the thread."""


class Backlog:
    """The flagged rows that wait for one destination, and the thread that writes them.

    Rows that arrive while the backlog `is_full` are dropped and counted.
    """

    def __init__(self, destination: Destination, finder: ReasonFinder) -> None:
        self._finder = finder
        self.destination = destination
        self._waiting: deque[Flagged] = deque()
        self._bytes: Counter[str] = Counter()  # Each thread counts under a key of its own.
        self._most_bytes = _MAX_WAITING_BYTES
        self._failing = False

    @contextmanager
    def running(self, memory_limit: int | None) -> Iterator[None]:
        """Run the writing thread inside the block.

        A destination that cannot be written is refused, unless its disk is only full.
        """
        if memory_limit is not None:
            self._most_bytes = min(_MAX_WAITING_BYTES, int(_SHARE_OF_MEMORY * memory_limit))
        try:
            self.destination.open()
        except OSError as error:
            if error.errno not in DISK_FULL:
                raise GuardError(
                    f"cannot write {error.filename}: {error.strerror}; {self.destination.remedy}"
                ) from error
            self._log_failure(error)
        stop = threading.Event()
        thread = threading.Thread(target=self._work, args=[stop], name="review", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join(_STOP_SECONDS)

    @property
    def is_full(self) -> bool:
        return self._bytes["offered"] - self._bytes["taken"] > self._most_bytes

    def add(self, flagged: Flagged) -> None:
        self._bytes["offered"] += flagged.size
        self._waiting.append(flagged)

    def _work(self, stop: threading.Event) -> None:
        last = False
        while not last:
            last = stop.wait(_FLUSH_SECONDS)
            if self._waiting:
                self._write([self._waiting.popleft() for _ in range(len(self._waiting))])

    def _write(self, requests: list[Flagged]) -> None:
        self._finder.fill_in([each.reasons for each in requests if each.reasons is not None])
        try:
            self._log_failure(self.destination.write(requests))
        except Exception:  # The thread must outlive a fault of ours.
            log.exception("flagged rows were lost", extra={"flag": self.destination.flag})
        self._bytes["taken"] += sum(each.size for each in requests)

    def _log_failure(self, error: OSError | None) -> None:
        if error is not None and not self._failing:
            message = "flagged rows cannot be written for review; requests are not affected"
            log.error(message, extra={"flag": self.destination.flag, "cause": error.strerror})
        self._failing = error is not None


class Review:
    """The action that hands one model's flagged rows to each backlog."""

    outputs: Sequence[TensorSpec] = ()

    def __init__(
        self,
        backlogs: Sequence[Backlog],
        name: str,
        manifest: Manifest,
        calibration_id: str,
        metrics: ModelMetrics,
        runner: ModelRunner,
    ) -> None:
        self._proofs = runner.proofs if has_reasons(manifest) else None
        self._rule = runner.rules.calibrated
        self._backlogs = backlogs
        self.header = ReviewHeader.of(name, calibration_id, manifest)
        self.parts = manifest.model.input_map.parts(manifest.model.input)
        self.metrics = metrics

    async def act(self, answer: Answer, rows: list[int]) -> None:
        if not rows:
            return
        request, verdicts = answer.request, take(answer.verdicts(), np.array(rows))
        sender = time.time(), request.id[:_MAX_ID_LENGTH], _trace_id(request.headers)
        size = _BYTES_A_ROW * len(rows) + (0 if verdicts.logits is None else verdicts.logits.nbytes)
        reasons = None
        if self._proofs is not None and answer.batch is not None:
            reasons = Reasons(self._proofs, self._rule, answer.batch[rows], verdicts)
            size += _COPIES_FOR_REASONS * reasons.batch.nbytes
        for backlog in self._backlogs:
            if backlog.is_full:
                backlog.destination.counts(self.metrics)["dropped"] += len(rows)
                continue
            inputs, more = backlog.destination.inputs(answer, rows)
            backlog.add(Flagged(self, *sender, rows, verdicts, inputs, size + more, reasons))


def _trace_id(headers: Headers) -> str | None:
    for key, value in headers:
        if key == "traceparent" and (found := _TRACEPARENT.match(str(value))):
            return found[1]
    return None
