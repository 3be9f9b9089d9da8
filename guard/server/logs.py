"""The server's log: one JSON object a line, on standard error. It never holds input data."""

import json
import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

_FIELDS = (
    "model",
    "version",
    "calibration_id",
    "scorer",
    "cause",
    "grpc",
    "http",
    "metrics",
    "answered",
)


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


@contextmanager
def logging_as_json() -> Iterator[None]:
    root, ours, handler = logging.getLogger(), logging.getLogger("guard"), logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    before, level = root.handlers, ours.level
    root.handlers = [handler]
    ours.setLevel(logging.INFO)
    try:
        yield
    finally:
        root.handlers = before
        ours.setLevel(level)
