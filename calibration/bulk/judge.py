"""Running a `Guard` or a `Client` on one chunk of rows, to get its columns of a score file.

A row that cannot be read, or that the model fails on, raises no error here. It is marked as
uncovered, and `FaultCounts` decides whether there are too many. Besides the labels of `Reason` and
the faults in reading a table, a row's `reason` may be `unreadable_image`, `model_failure` or
`unstated`.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from calibration.data.images import opened
from calibration.data.reading import text_array
from calibration.data.result_files import class_column
from calibration.data.stream import Fault, Rows
from calibration.memory import stop_if_out_of_memory
from guard.backends.heap import reuse_blocks_up_to
from guard.backends.onnx_runtime import runtime_errors
from guard.bundle.resize_crop import ResizeCrop
from guard.detection.capabilities import Capabilities
from guard.detection.coverage import Coverage, Reason, Unanswerable
from guard.detection.verdicts import (
    CONFIRMED,
    EXPLANATION,
    IN_WORDS,
    NO_PREDICTION,
    PREFIX,
    PROVEN,
    REASONS,
    Verdicts,
)
from guard.errors import GuardError, ShapeError, one_line
from guard.predictor import Guard
from guard.rows.images import ImageSource
from guard.rows.reader import RowReader
from guard.tensors import Array

if TYPE_CHECKING:
    from guard.client import Client

SCORES = "scores"
# Indexed by `Reason`. The last is for a row that a server marks as uncovered although its values
# look covered, since a reply does not say why.
_REASONS = text_array(["", *(reason.label for reason in Reason), "unstated"])
_BLOCK_BYTES = 16 << 20  # Freed blocks up to this size are reused, since all chunks are alike.
_MOSTLY = 0.9  # Of the rows: the share that may be damaged images, or that the model may fail on.


class Judged(NamedTuple):
    """One chunk's columns of a score file, and the faults that were found in its rows."""

    first: dict[str, Array]  # The columns that come before a row's id.
    last: dict[str, Array]  # Those that come after it.
    faults: list[Fault]
    at_fault: Counter[tuple[str, str]]  # A table's uncovered rows, by reason and column.


def wanted_outputs(
    capabilities: Capabilities, reasons: bool | None, explain: bool, verify: bool
) -> list[str]:
    """The optional outputs to ask the model for.

    Without `verify`, `confirmed` and `proven` are asked for only where they take no further search:
    with the verified scorer, or for `confirmed` where the reasons need an example anyway.
    """
    words = [REASONS] * (capabilities.has_reasons if reasons is None else reasons)
    words += [EXPLANATION] * explain
    confirms = capabilities.has_examples and (verify or capabilities.is_verified or bool(words))
    return words + [CONFIRMED] * confirms + [PROVEN] * (verify or capabilities.is_verified)


class Judge:
    """A callable that turns a chunk of `Rows` into its columns of a score file.

    `resize_crop` applies to image files, and `outputs` is from `wanted_outputs`.
    """

    def __init__(
        self,
        model: "Guard | Client",
        resize_crop: ResizeCrop | None,
        eps: float | None,
        outputs: Sequence[str],
        with_scores: bool,
    ) -> None:
        reuse_blocks_up_to(_BLOCK_BYTES)
        self._scores = model._capabilities.scores if with_scores else None
        self._model, self._eps, self._outputs = model, eps, outputs
        self._capabilities, self._class_names = model._capabilities, model._class_names
        self._reader = reader = model._reader
        resized = replace(reader.preprocessing, framing=resize_crop)
        self._image_reader = RowReader(reader.spec, reader.input_map, resized)
        self._coverage = Coverage(reader.spec, reader.preprocessing)
        self._unanswerable = Unanswerable(reader.preprocessing).cells

    def __call__(self, rows: Rows) -> Judged:
        batch, faults = self._tensor(rows)
        reasons, is_asked = self._check_values(batch)
        for fault in faults:
            is_asked[fault.rows] = False
        covered = np.flatnonzero(is_asked & (reasons == 0))
        suspect = np.flatnonzero(is_asked & (reasons > 0))
        batch[covered] = self._reader.input_map.rounded(batch[covered])

        first, last = self._unanswered(len(batch))
        answers = [*self._answers(batch, covered, faults), *self._answers(batch, suspect, None)]
        for some, verdicts in answers:
            for name, column in (first | last).items():
                if (values := self._column(verdicts, name, column)) is not None:
                    column[some] = values
            if verdicts.why_uncovered is not None:
                reasons[some] = verdicts.why_uncovered

        uncovered = last["uncovered"]
        last["reason"] = _REASONS[np.where(reasons, reasons, len(_REASONS) - 1) * uncovered]
        for fault in reversed(faults):
            last["reason"][fault.rows] = fault.reason
        first |= class_column(first["prediction"], self._class_names)
        return Judged(
            first, last, faults, self._at_fault(batch[uncovered], last["reason"][uncovered])
        )

    def _at_fault(self, batch: Array, reasons: Array) -> Counter[tuple[str, str]]:
        """Count uncovered rows under their `reasons`, once for each named column at fault."""
        counts, names = Counter[tuple[str, str]](), self._reader.preprocessing.columns
        if names is None or batch.ndim != 2 or not len(batch):
            return counts
        found = self._coverage.cells(batch)
        for reason, cells in self._refused(batch):
            found[reason] = found.get(reason, cells) | cells
        for reason, cells in found.items():
            rows = cells[reasons == reason.label].sum(axis=0)
            counts.update({(reason.label, names[n]): int(rows[n]) for n in np.flatnonzero(rows)})
        return counts

    def _tensor(self, rows: Rows) -> tuple[Array, list[Fault]]:
        """The rows as the model's input tensor, and the faults that mark its meaningless rows."""
        reader, faults = self._reader, [*rows.faults]
        with np.errstate(over="ignore"):
            if isinstance(rows.values, dict):
                arranged = self._decoded(rows.values, faults)
            else:
                arranged = reader.arranged(rows.values, rows.is_resized)
            faults += self._unit_faults(arranged)
            return reader.preprocessing.normalise(arranged).astype(reader.spec.dtype), faults

    def _decoded(self, images: dict[int, ImageSource], faults: list[Fault]) -> Array:
        """The images [rows, ...] in the model's layout. A bad one adds to `faults`, and stays 0."""
        reader = self._image_reader
        arranged = np.zeros((len(images), *reader.preprocessing.row_shape), np.float32)
        for row, (number, image) in enumerate(images.items()):
            try:
                with opened(image, number, reader.resize_crop) as picture:
                    arranged[row] = reader.arranged_image(picture)[0]
            except ShapeError as error:
                faults.append(Fault(Reason.SHAPE.label, np.array([row]), str(error)))
            except GuardError as error:
                faults.append(Fault("unreadable_image", np.array([row]), str(error), _MOSTLY))
        return arranged

    def _unit_faults(self, arranged: Array) -> list[Fault]:
        """A fault for pixels far past white. Where there are bounds, `Coverage` finds those."""
        preprocessing = self._reader.preprocessing
        if preprocessing.bounds is not None:
            return []
        flat = arranged.reshape(len(arranged), -1)
        highest = np.where(np.isfinite(flat), flat, 0).max(axis=1)
        rows = np.flatnonzero(preprocessing.is_far_past_white(highest))
        try:
            preprocessing.check_range(0, float(highest.max()))
        except GuardError as error:
            return [Fault(Reason.OUT_OF_BOUNDS.label, rows, str(error))]
        return []

    def _check_values(self, batch: Array) -> tuple[Array, Array]:
        """Each row's `Reason` as far as its values tell, and a mask of rows to send the model."""
        reader, is_asked = self._reader, np.ones(len(batch), bool)
        found = self._coverage.reasons(batch)
        reasons = np.zeros(len(batch), np.uint8) if found is None else found
        if found is not None and not reader.schema.takes_missing:
            is_asked &= np.isfinite(batch).reshape(len(batch), -1).all(axis=1)
        for reason, cells in self._refused(batch):
            rows = cells.reshape(len(batch), -1).any(axis=1)
            reasons, is_asked = np.where(reasons, reasons, reason.on(rows)), is_asked & ~rows
        return reasons, is_asked

    def _refused(self, batch: Array) -> list[tuple[Reason, Array]]:
        """Each reason for which the model cannot take some cells, with a mask of those cells."""
        input_map = self._reader.input_map
        refused = [(Reason.UNKNOWN_CATEGORY, self._unanswerable(batch))]
        if input_map.levels is None:  # Levels are rounded, and other integers never.
            refused.append((Reason.FRACTION, input_map.not_whole(batch)))
        return [(reason, cells) for reason, cells in refused if cells is not None]

    def _unanswered(self, rows: int) -> tuple[dict[str, Array], dict[str, Array]]:
        """The `first` and `last` columns, filled as for rows that the model has no answer for."""
        words = [name for name in IN_WORDS if name in self._outputs]
        first: dict[str, Array] = {
            "prediction": np.full(
                (rows, *self._capabilities.prediction_shape), NO_PREDICTION, np.int64
            ),
            "logit_margin": np.zeros(rows, np.float32),
            "margin": np.zeros(rows, np.float32),
            "risk": np.ones(rows, np.float32),
            "brittle": np.ones(rows, bool),
        }
        scores = {}
        if (spec := self._scores) is not None:
            dtype = np.result_type(spec.dtype, np.float32)
            scores[SCORES] = np.full((rows, math.prod(spec.row_shape)), np.nan, dtype)
        last = {
            **{name.removeprefix(PREFIX): np.full(rows, "", "T") for name in words},
            **scores,
            "confirmed": np.zeros(rows, bool),
            "proven": np.zeros(rows, bool),
            "uncovered": np.ones(rows, bool),
        }
        return first, last

    def _column(self, verdicts: Verdicts, name: str, column: Array) -> Array | None:
        if name != SCORES or self._scores is None:
            values: Array | None = getattr(verdicts, name)
            return values
        scores = verdicts.outputs.get(self._scores.name)  # An upstream may give others.
        fits = scores is not None and scores.size == len(verdicts) * column.shape[1]
        return np.reshape(scores, (len(verdicts), -1)) if scores is not None and fits else None

    def _answers(
        self, batch: Array, rows: Array, faults: list[Fault] | None
    ) -> Iterator[tuple[Array, Verdicts]]:
        """Yield row numbers with their verdicts, and bisect to isolate rows that are refused.

        For covered rows, pass `faults`, which gains one for each row that the model fails on. For
        uncovered rows pass None, since they have a reason already.
        """
        waiting = [rows] if len(rows) else []
        while waiting:
            some = waiting.pop()
            outputs = () if faults is None else self._outputs
            try:
                yield some, self._model.predict(batch[some], eps=self._eps, outputs=outputs)
            except Exception as error:  # Any that is not the fault of a row is raised again.
                stop_if_out_of_memory(error)
                if not self._is_refusal(error, are_covered=faults is not None):
                    raise
                if len(some) > 1:
                    waiting += np.array_split(some, 2)[::-1]
                elif faults is not None:
                    message = (
                        f"the model fails on a row ({one_line(error)[:300]}); check its values"
                    )
                    faults.append(Fault("model_failure", some, message, _MOSTLY))

    def _is_refusal(self, error: Exception, are_covered: bool) -> bool:
        """Whether some rows' values caused the error. The guard itself refuses no covered row."""
        if isinstance(self._model, Guard):
            is_ours = isinstance(error, GuardError)
            return not are_covered if is_ours else isinstance(error, runtime_errors())
        return not are_covered and self._model._is_refusal(error)
