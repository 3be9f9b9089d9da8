"""--review-log: a JSON line for each flagged row."""

import errno
import os
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from guard.metrics import ModelMetrics
from guard.server.core.actions.review import Flagged
from guard.server.core.runner import Answer

_LINES_A_WRITE = 1000


class ReviewLog:
    """The `Destination` that appends each flagged row's record to a file.

    The file is opened for each write, so it may be rotated or removed at any time.
    """

    flag = "--review-log"
    remedy = f"give {flag} a file in a folder that exists, and that this user may write to"

    def __init__(self, path: Path) -> None:
        self._path = path
        self._cut_short = False

    def open(self) -> None:
        self._append(b"")

    def counts(self, metrics: ModelMetrics) -> dict[str, int]:
        return metrics.review_rows

    def inputs(self, answer: Answer, rows: list[int]) -> tuple[Sequence[None], int]:
        return (), 0

    def write(self, requests: Sequence[Flagged]) -> OSError | None:
        failure = None
        lines = ((each.review, record.line()) for each in requests for record in each.records())
        while some := list(islice(lines, _LINES_A_WRITE)):
            try:
                self._append(b"".join(line for _, line in some))
                outcome = "written"
            except OSError as error:
                failure, outcome = error, "failed"
            for review, _ in some:
                review.metrics.review_rows[outcome] += 1
        return failure

    def _append(self, content: bytes) -> None:
        """Append in one write, so that replicas can share the file.

        If the last write was cut short, a newline goes first.
        """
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
