"""--review-log: a JSON line for each flagged row, written on a thread that no request waits for."""

import errno
import json
import logging
import os
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from guard.capture.store import DISK_FULL
from guard.detection.coverage import Reason
from guard.detection.verdicts import Verdicts
from guard.errors import GuardError
from guard.metrics import ModelMetrics
from guard.server.core.runner import Answer
from guard.tensors import TensorSpec

log = logging.getLogger(__name__)

_FLUSH_SECONDS = 0.5
_STOP_SECONDS = 3.0  # A disk that hangs must not keep the server from stopping.
_MAX_WAITING_ROWS = 200_000
_MAX_ID_LENGTH = 1024
_LINES_A_WRITE = 1000


class _Entry(NamedTuple):
    review: "Review"
    time: float
    id: str
    rows: list[int]
    verdicts: Verdicts


class ReviewLog:
    """The file is opened for each write, so it may be rotated or removed at any time."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._waiting: deque[_Entry] = deque()
        self._rows: Counter[str] = Counter()  # Each thread counts under a key of its own.
        self._failing = False
        self._cut_short = False

    @contextmanager
    def running(self) -> Iterator[None]:
        """A file that cannot be written is refused. A full disk must stop no server."""
        try:
            self._append(b"")
        except OSError as error:
            if error.errno not in DISK_FULL:
                raise GuardError(
                    f"cannot write {self._path}: {error.strerror}; give --review-log a file in a "
                    "folder that exists, and that this user may write to"
                ) from error
            self._failed(error)
        stop = threading.Event()
        thread = threading.Thread(target=self._work, args=[stop], name="review-log", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join(_STOP_SECONDS)

    def offer(self, entry: _Entry) -> bool:
        if self._rows["offered"] - self._rows["taken"] > _MAX_WAITING_ROWS:
            return False
        self._rows["offered"] += len(entry.rows)
        self._waiting.append(entry)
        return True

    def _work(self, stop: threading.Event) -> None:
        last = False
        while not last:
            last = stop.wait(_FLUSH_SECONDS)
            lines: list[tuple[Review, str]] = []
            for _ in range(len(self._waiting)):
                entry = self._waiting.popleft()
                for line in _lines(entry):
                    lines.append((entry.review, line))
                    if len(lines) == _LINES_A_WRITE:
                        self._write(lines)
                        lines = []
                self._rows["taken"] += len(entry.rows)
            if lines:
                self._write(lines)

    def _write(self, lines: list[tuple["Review", str]]) -> None:
        outcome = "written"
        try:
            self._append("".join(line for _, line in lines).encode())
            self._failing = False
        except OSError as error:
            self._failed(error)
            outcome = "failed"
        for review, _ in lines:
            review.metrics.review_rows[outcome] += 1

    def _append(self, content: bytes) -> None:
        """In one write, so that replicas can share the file. A line that was cut gets its end."""
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK
        descriptor = os.open(self._path, flags, 0o600)
        try:
            content = b"\n" * self._cut_short + content
            written = os.write(descriptor, content)
        finally:
            os.close(descriptor)
        self._cut_short = written > 0 and not content[:written].endswith(b"\n")
        if written < len(content):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _failed(self, error: OSError) -> None:
        if not self._failing:
            message = "the review log cannot be written; requests are not affected"
            log.error(message, extra={"cause": error.strerror})
        self._failing = True


class Review:
    """One model's action on the log."""

    outputs: Sequence[TensorSpec] = ()

    def __init__(
        self, to: ReviewLog, model: str, calibration_id: str, metrics: ModelMetrics
    ) -> None:
        self._log = to
        self.fields = {"model": model, "calibration_id": calibration_id}
        self.metrics = metrics

    async def act(self, answer: Answer, rows: list[int]) -> None:
        if not rows:
            return
        identity = answer.request.id[:_MAX_ID_LENGTH]
        if not self._log.offer(_Entry(self, time.time(), identity, rows, answer.verdicts())):
            self.metrics.review_rows["dropped"] += len(rows)


def _lines(entry: _Entry) -> Iterator[str]:
    """ASCII, so that no id can end a line, or pass for anything but text."""
    verdicts = entry.verdicts
    when = datetime.fromtimestamp(entry.time, UTC).isoformat(timespec="milliseconds")
    for row in entry.rows:
        reason = 0 if verdicts.reasons is None else int(verdicts.reasons[row])
        fields = {"time": when, **entry.review.fields, "id": entry.id, "row": row}
        for name in ("prediction", "brittle", "margin", "risk", "logit_margin", "uncovered"):
            fields[name] = getattr(verdicts, name)[row].tolist()
        fields["reason"] = Reason(reason).label if reason else None
        yield json.dumps(fields) + "\n"
