"""--review-inputs: keeping each flagged input as it came, in the format of `guard.capture.review`.

The server never removes a file. Once the folder is at its quota, new inputs are counted and not
kept, until someone moves files out. The folder is measured only now and then, so replicas that
share it may pass the quota by what they write meanwhile.
"""

import contextlib
import errno
import io
import math
import os
import secrets
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from guard.capture import review
from guard.capture.layout import model_folder
from guard.capture.review import Cell, Record
from guard.capture.store import on_disk, write_file
from guard.errors import GuardError
from guard.metrics import ModelMetrics
from guard.protocol.infer_types import BYTES_A_TEXT, InferRequest
from guard.rows.images import sent_suffix
from guard.server.core.actions.review import Flagged, Review
from guard.server.core.runner import Answer
from guard.tensors import TEXT, Array

# The folder is measured again after this long, since other replicas add files and people take them.
_RECOUNT_SECONDS = 2.0
_RECOUNT_SHARE = 0.02  # Or later, so that measuring takes at most this share of the time.


@dataclass(frozen=True)
class _Row:
    """A row of the model's tensor, with the cells that this tensor does not hold exactly.

    In the tensor, texts are codes and long integers are rounded.
    """

    values: Array
    exact: dict[str, list[Cell]]  # By the name of their input.


class ReviewInputs:
    """The `Destination` that writes each flagged row's input and record as files."""

    flag = "--review-inputs"
    remedy = f"give {flag} a folder that this user may write to"

    def __init__(self, folder: Path, megabytes: int) -> None:
        self._folder = folder
        self._quota = megabytes << 20
        self._used = 0
        self._recount_at = -math.inf

    def open(self) -> None:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=self._folder):
            pass

    def counts(self, metrics: ModelMetrics) -> dict[str, int]:
        return metrics.review_inputs

    def inputs(self, answer: Answer, rows: list[int]) -> tuple[Sequence[bytes | _Row], int]:
        """Each row's image file or values. There are none if a sidecar could not read them."""
        if images := answer.request.images:
            return [images[row] for row in rows], sum(len(images[row]) for row in rows)
        if answer.batch is None:
            return (), 0
        batch = answer.batch[rows]
        exact = _exact(answer.own_request, len(answer.batch), rows) if batch.ndim == 2 else {}
        size = sum(BYTES_A_TEXT + len(str(cell)) for each in exact.values() for cell in each.flat)
        kept = [
            _Row(values, {name: each[place].tolist() for name, each in exact.items()})
            for place, values in enumerate(batch)
        ]
        return kept, batch.nbytes + size

    def write(self, requests: Sequence[Flagged]) -> OSError | None:
        failure = None
        self._recount()
        for flagged in requests:
            counts = flagged.review.metrics.review_inputs
            counts["unreadable"] += len(flagged.rows) - len(flagged.inputs)
            for record, sent in zip(flagged.records(), flagged.inputs, strict=False):
                try:
                    self._keep(flagged.review, record, sent)
                    counts["written"] += 1
                except OSError as error:
                    failure = error
                    counts["over_quota" if isinstance(error, _OverQuotaError) else "failed"] += 1
        return failure

    def _keep(self, action: Review, record: Record, sent: bytes | _Row) -> None:
        header = action.header
        record, content = _with_input(action, record, sent)
        name = review.new_name(record)
        files = {} if record.suffix is None else {name + record.suffix: content}
        files[name + review.RECORD] = record.line()
        folder = model_folder(self._folder, header.model) / header.calibration_id
        is_new = not (folder / review.HEADER).exists()
        described = {review.HEADER: msgspec.json.encode(header)} if is_new else {}
        size = sum(on_disk(len(each)) for each in (described | files).values())
        if self._used + size > self._quota:
            raise _OverQuotaError(errno.EDQUOT, "it is full; move files out, or raise --review-mb")
        if is_new:
            for each in (self._folder, folder.parent, folder):
                each.mkdir(0o700, parents=True, exist_ok=True)
        try:
            for file, content in (described | files).items():
                write_file(folder, file, f".{secrets.token_hex(6)}.tmp", content)
        except OSError:
            for file in files:  # An input without its record would only take room.
                (folder / file).unlink(missing_ok=True)
            raise
        self._used += size

    def _recount(self) -> None:
        if (start := time.monotonic()) < self._recount_at:
            return
        self._used = 0
        for parent, _, names in os.walk(self._folder):
            for name in names:
                with contextlib.suppress(OSError):
                    self._used += on_disk(os.lstat(f"{parent}/{name}").st_size)
        seconds = time.monotonic() - start
        self._recount_at = start + max(_RECOUNT_SECONDS, seconds / _RECOUNT_SHARE)


class _OverQuotaError(OSError):
    pass


def _exact(request: InferRequest, count: int, rows: list[int]) -> dict[str, Array]:
    """The cells [rows, columns] of each input that is text or whole numbers."""
    exact = {}
    for tensor in request.inputs:
        if tensor.datatype == TEXT or "INT" in tensor.datatype:
            with contextlib.suppress(GuardError, ValueError):  # An input for the upstream alone.
                exact[tensor.name] = tensor.array().reshape(count, -1)[rows]
    return exact


def _with_input(action: Review, record: Record, sent: bytes | _Row) -> tuple[Record, bytes]:
    """The record with a table's cells or a file's suffix added, and that file's content."""
    if isinstance(sent, bytes):
        return msgspec.structs.replace(record, suffix=sent_suffix(sent)), sent
    if not action.header.preprocessing.is_table:
        file = io.BytesIO()
        np.save(file, sent.values)
        return msgspec.structs.replace(record, suffix=review.TENSOR), file.getvalue()
    cells: list[Cell] = [None if np.isnan(each) else float(str(each)) for each in sent.values]
    start = 0
    for part in action.parts:
        if part.name in sent.exact:
            cells[start : start + part.row_shape[0]] = sent.exact[part.name]
        start += part.row_shape[0]
    return msgspec.structs.replace(record, cells=cells), b""
