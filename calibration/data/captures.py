"""Reading what `guard serve --capture` kept, even while it goes on."""

import contextlib
import logging
from pathlib import Path

import msgspec
import numpy as np

from calibration.data.numpy_files import DAMAGED
from guard.capture import layout
from guard.capture.layout import Header
from guard.errors import GuardError, one_line, quote
from guard.tensors import Array

log = logging.getLogger(__name__)

# Of the bounds' span, or of `std` where a side is open. Normalising and back rounds, and a client
# may round its mean differently.
_ROUNDING = 2e-3


class EmptyCaptureError(GuardError):
    def __init__(self, folder: Path, header: Header) -> None:
        super().__init__(f"the capture {folder} holds no rows yet; let traffic reach the server")
        self.header = header


def is_capture(path: Path) -> bool:
    return path.is_dir() and bool(_model_folders(path))


def read_capture(path: Path) -> tuple[Array, Header]:
    """Float32 rows in data units and the model's layout, and the latest header.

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
    rows: dict[int, Array] = {}
    left_out = dict.fromkeys(("damaged", "outside the bounds", "of an earlier shape"), 0)
    cut = layout.KEYS
    for day, header in headers.items():
        with contextlib.suppress(FileNotFoundError):  # The day has just expired.
            if header.input.row_shape != latest.input.row_shape:
                left_out["of an earlier shape"] += len(layout.list_day(day).rows)
                continue
            found = _read_day(day, header, left_out)
            cut = min(cut, layout.list_day(day).cut)  # Last: it covers what went meanwhile.
            rows |= found
    for cause, count in left_out.items():
        if count:
            log.warning("Left out of the capture: %s rows that are %s.", f"{count:,}", cause)
    if not (keys := sorted(key for key in rows if key < cut)):
        raise EmptyCaptureError(folder, latest)
    return np.stack([rows[key] for key in keys]), latest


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


def _read_day(day: Path, header: Header, left_out: dict[str, int]) -> dict[int, Array]:
    rows, preprocessing = {}, header.preprocessing
    low, high = preprocessing.limits()
    span = high - low
    slack = _ROUNDING * np.where(
        np.isfinite(span), span, preprocessing.broadcast(preprocessing.std)
    )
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
            left_out["damaged"] += 1
            continue
        row = preprocessing.denormalise(tensor)
        if np.all(np.isfinite(row) & (low - slack <= row) & (row <= high + slack)):
            rows[key] = row.clip(low, high)
        else:
            left_out["outside the bounds"] += 1
    return rows
