"""Reading what `guard serve --capture` kept, even while it goes on."""

import contextlib
import logging
from collections import Counter
from pathlib import Path

import msgspec
import numpy as np

from calibration.data.numpy_files import DAMAGED
from calibration.data.reading import LeftOut, Source
from calibration.data.stored import StoredRows
from guard.capture import layout
from guard.capture.layout import Header
from guard.detection.coverage import Coverage, Reason
from guard.errors import GuardError, one_line, quote
from guard.tensors import Array

log = logging.getLogger(__name__)

_DAMAGED = "damaged"
_EARLIER_SHAPE = "of an earlier shape"
_UNCOVERED = {Reason.OUT_OF_BOUNDS: "outside the bounds", Reason.MISSING_VALUE: "missing a value"}


class EmptyCaptureError(GuardError):
    def __init__(self, folder: Path, header: Header, left_out: LeftOut) -> None:
        if left_out.uncovered:
            state = "only rows that are uncovered; check how the clients normalise them"
        else:
            state = "no rows yet; let traffic reach the server"
        super().__init__(f"the capture {folder} holds {state}")
        self.header = header
        self.left_out = left_out


def is_capture(path: Path) -> bool:
    return path.is_dir() and bool(_model_folders(path))


def read_capture(path: Path, limit: int | None) -> Source:
    """Float32 rows in data units and the model's layout, under the latest header.

    The order is random, so the first few are a uniform sample too. All are read at once, since the
    server goes on replacing them.
    """
    folder, *others = _model_folders(path)
    if others:
        raise GuardError(
            f"{path} holds the captures of {len(others) + 1} models; give one, such as {folder}"
        )
    headers = {day: h for day in layout.day_folders(folder) if (h := _header(day)) is not None}
    latest = max(headers.values(), key=lambda header: header.created)
    found: dict[int, Array | str] = {}  # Each key's row, or why it is left out.
    cut = layout.KEYS
    for day, header in headers.items():
        with contextlib.suppress(FileNotFoundError):  # The day has just expired.
            if header.input.row_shape != latest.input.row_shape:
                found |= dict.fromkeys(layout.list_day(day).rows, _EARLIER_SHAPE)
                continue
            of_the_day = _read_day(day, header)
            cut = min(cut, layout.list_day(day).cut)  # Last: it covers what went meanwhile.
            found |= of_the_day

    rows = []
    causes: Counter[str] = Counter()
    for entry in (found[key] for key in sorted(found) if key < cut):
        if not isinstance(entry, str):
            rows.append(entry)
        elif limit is None or len(rows) < limit:
            causes[entry] += 1
    for cause, count in causes.items():
        log.warning("Left out of the capture: %s rows that are %s.", f"{count:,}", cause)
    unreadable = causes[_DAMAGED] + causes[_EARLIER_SHAPE]
    left_out = LeftOut(causes.total() - unreadable, unreadable)
    if not rows:
        raise EmptyCaptureError(folder, latest, left_out)
    return Source(
        StoredRows.of(np.stack(rows)),
        columns=latest.preprocessing.columns,
        framing=latest.preprocessing.framing,
        capture=latest,
        left_out=left_out,
    )


def _model_folders(path: Path) -> list[Path]:
    """`path` is the folder that --capture named, or one model's inside it."""

    def has_days(folder: Path) -> bool:
        return any((day / layout.HEADER).is_file() for day in layout.day_folders(folder))

    try:
        if has_days(path):
            return [path]
        inside = (p for p in sorted(path.iterdir()) if p.name[0] != "." and p.name != "lost+found")
        return [folder for folder in inside if folder.is_dir() and has_days(folder)]
    except OSError as error:
        raise GuardError(
            f"cannot read {error.filename}: {error.strerror}; check its permissions "
            "(only the server's user can read a capture)"
        ) from error


def _header(day: Path) -> Header | None:
    path = day / layout.HEADER
    try:
        fields = msgspec.json.decode(path.read_bytes().removeprefix(b"\xef\xbb\xbf"), type=dict)
        if (version := fields.get("format_version")) != layout.FORMAT_VERSION:
            raise GuardError(
                f"{path} has format_version {quote(version)}, and this release reads "
                f"{layout.FORMAT_VERSION}; upgrade margin-guard"
            )
        return msgspec.convert(fields, Header)
    except FileNotFoundError:
        return None
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise GuardError(f"{path} is damaged ({one_line(error)}); remove {day}") from error


def _read_day(day: Path, header: Header) -> dict[int, Array | str]:
    preprocessing = header.preprocessing
    coverage = Coverage(header.input, preprocessing)
    limits = preprocessing.limits()
    rows: dict[int, Array | str] = {}
    for key, path in layout.list_day(day).rows.items():
        if path.suffix != f".{layout.ROW}":
            continue
        try:
            tensor = np.array(np.lib.format.open_memmap(path, "r"))
            if (tensor.shape, tensor.dtype) != (header.input.row_shape, header.input.dtype):
                raise ValueError
        except FileNotFoundError:
            continue
        except DAMAGED:  # Such as after a power cut.
            rows[key] = _DAMAGED
            continue
        reasons = coverage.reasons(tensor[None])
        if reasons is None:
            rows[key] = preprocessing.denormalise(tensor).clip(*limits)
        else:
            rows[key] = _UNCOVERED[Reason(reasons[0])]
    return rows
