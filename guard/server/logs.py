"""The server's log: one JSON object a line, on standard error. It never holds input data.

A line has `time`, `level` and `message`, and fields such as `model` and `cause`. Requests are not
logged. An exception appears as its type and its stack, without its text. The native warnings of
gRPC and ONNX Runtime are not JSON.

No request waits for the log's reader. Past `MAX_WAITING_LINES`, new lines are dropped, and a later
line gives their number as `dropped`.
"""

import json
import logging
import os
import queue
import stat
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

_FIELDS = (
    "model",
    "version",
    "calibration_id",
    "scorer",
    "cause",
    "flag",
    "grpc",
    "http",
    "metrics",
    "answered",
    "dropped",
    "connections",
)
MAX_WAITING_LINES = 1000
_STANDARD_ERROR = 2
_FLUSH_SECONDS = 2


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        ours = record.name.startswith("guard.")
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            # Below its first line, asyncio prints objects, which may hold a request.
            "message": record.getMessage() if ours else str(record.msg).partition("\n")[0],
            **{name: vars(record)[name] for name in _FIELDS if name in vars(record)},
        }
        if record.exc_info and (error := record.exc_info[1]):
            # Not the exception's text: a library may quote the values that it failed on.
            frames = traceback.extract_tb(error.__traceback__)
            entry["exception"] = type(error).__name__
            entry["stack"] = [f"{frame.filename}:{frame.lineno} {frame.name}" for frame in frames]
        return json.dumps(entry)


class _Lines(logging.Handler):
    """Hands lines to a thread, so that a full pipe stalls nothing. Past a limit it drops them."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(JsonFormatter())
        self.waiting: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._dropped = 0

    def emit(self, record: logging.LogRecord) -> None:
        if self.waiting.qsize() >= MAX_WAITING_LINES:
            self._dropped += 1
            return
        if self._dropped:
            fields = {"name": __name__, "levelname": "WARNING", "dropped": self._dropped}
            note = logging.makeLogRecord(fields | {"msg": "nobody read the log, so lines are lost"})
            self.waiting.put(self.format(note))
            self._dropped = 0
        self.waiting.put(self.format(record))

    def write(self, descriptor: int) -> None:
        """Write lines until None comes.

        This avoids `sys.stderr`, since Python could not exit while this thread held its lock.
        """
        for line in iter(self.waiting.get, None):
            unwritten = f"{line}\n".encode()
            with suppress(OSError):  # There is nowhere else to say so.
                while unwritten:
                    unwritten = unwritten[os.write(descriptor, unwritten) :]
        os.close(descriptor)


@contextmanager
def _without_waiting() -> Iterator[None]:
    """Make native libraries' writes to standard error fail, and not block, on a full pipe.

    The pipe is opened anew, since other processes may share the flags of the inherited one.
    """
    inherited = os.dup(_STANDARD_ERROR)
    if sys.platform == "linux" and stat.S_ISFIFO(os.fstat(inherited).st_mode):
        with suppress(OSError):  # The pipe is another user's, or has no reader.
            own = os.open(f"/proc/self/fd/{inherited}", os.O_WRONLY | os.O_NONBLOCK)
            os.dup2(own, _STANDARD_ERROR)
            os.close(own)
    try:
        yield
    finally:
        os.dup2(inherited, _STANDARD_ERROR)
        os.close(inherited)


@contextmanager
def logging_as_json() -> Iterator[None]:
    """Send all logging and warnings to standard error as JSON, inside the block."""
    root, ours, lines = logging.getLogger(), logging.getLogger("guard"), _Lines()
    writer = threading.Thread(
        target=lines.write, args=[os.dup(_STANDARD_ERROR)], name="log", daemon=True
    )
    writer.start()
    before, level = root.handlers, ours.level
    root.handlers = [lines]
    ours.setLevel(logging.INFO)
    logging.captureWarnings(True)
    try:
        with _without_waiting():
            yield
    finally:
        logging.captureWarnings(False)
        root.handlers = before
        ours.setLevel(level)
        lines.waiting.put(None)
        writer.join(_FLUSH_SECONDS)
