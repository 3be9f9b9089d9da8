"""Flags for each row of some data, from a `Guard` or a `Client`. This needs no torch."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import grpc
import numpy as np

from calibration.config import ScoreSettings
from calibration.data.dataset import load_dataset
from calibration.data.reading import text_array
from calibration.data.tables import class_column
from guard.client import Client
from guard.detection.coverage import Coverage, Reason
from guard.detection.verdicts import EXPLANATION, NO_PREDICTION, PREFIX, REASONS, Verdicts
from guard.errors import GuardError
from guard.predictor import Guard
from guard.tensors import Array

_COLUMNS = ("prediction", "logit_margin", "margin", "risk", "brittle", "uncovered")
_UNANSWERED = (NO_PREDICTION, 0, 0, 1, True, True)
_TYPES = (np.int64, np.float32, np.float32, np.float32, bool, bool)
# By each `Reason`'s code. A reply does not say why a server doubts a row that looks covered.
_REASONS = text_array(["", *(reason.label for reason in Reason), "unstated"])


def score_rows(
    model: Guard | Client,
    data: Path,
    settings: ScoreSettings,
    *,
    with_reasons: bool | None = None,
    explain: bool = False,
) -> dict[str, Array]:
    """The columns of a score file. A row that cannot be judged is uncovered, with its reason.

    The columns that flip each row are named by default where the bundle can give them.
    """
    with_reasons = model._has_reasons if with_reasons is None else with_reasons
    outputs = [REASONS] * with_reasons + [EXPLANATION] * explain
    reader = model._reader
    preprocessing = reader.preprocessing
    schema = replace(reader.schema, gaps=True)
    reading = replace(settings.reading.for_bundle(schema), any_values=True)
    dataset = load_dataset(data, settings.limit, reading)
    if preprocessing.bounds is None:  # Otherwise rows in other units are uncovered.
        preprocessing.check_range(dataset.low, dataset.high)

    coverage = Coverage(reader.spec, preprocessing)
    columns = {
        name: np.full(len(dataset), value, dtype)
        for name, value, dtype in zip(_COLUMNS, _UNANSWERED, _TYPES, strict=True)
    }
    told = {name.removeprefix(PREFIX): np.full(len(dataset), "", "T") for name in outputs}
    reasons, start = np.zeros(len(dataset), np.uint8), 0
    for chunk in dataset.chunks():
        with np.errstate(over="ignore"):
            rows = reader.arranged(chunk, dataset.is_framed)
            batch = preprocessing.normalise(rows).astype(reader.spec.dtype)
        found = reasons[start : start + len(batch)]
        if (foreseen := coverage.reasons(batch)) is not None:
            found[:] = foreseen
        covered, doubtful = np.flatnonzero(found == 0), np.flatnonzero(found)
        batch[covered] = reader.input_map.rounded(batch[covered])
        if not reader.schema.gaps:  # Such a model has no answer for these, so it is not asked.
            doubtful = doubtful[np.isfinite(batch).reshape(len(batch), -1).all(axis=1)[doubtful]]
        for rows, verdicts in _answers(model, batch, covered, doubtful, settings.eps, outputs):
            if verdicts.prediction.ndim > columns["prediction"].ndim:
                shape = (len(dataset), verdicts.prediction.shape[1])
                columns["prediction"] = np.full(shape, NO_PREDICTION)
            for name, column in columns.items():
                column[start + rows] = getattr(verdicts, name)
            for name, column in told.items():
                if (texts := getattr(verdicts, name)) is not None:
                    column[start + rows] = text_array(texts)
            if verdicts.why_uncovered is not None:
                found[rows] = verdicts.why_uncovered
        start += len(batch)

    uncovered = columns.pop("uncovered")
    reasons = np.where(uncovered & (reasons == 0), len(_REASONS) - 1, reasons * uncovered)
    return {
        **columns,
        **class_column(columns["prediction"], model._class_names),
        **dataset.identifiers,
        **told,
        "uncovered": uncovered,
        "reason": _REASONS[reasons],
    }


def _answers(
    model: Guard | Client,
    batch: Array,
    covered: Array,
    uncovered: Array,
    eps: float | None,
    outputs: Sequence[str],
) -> Iterator[tuple[Array, Verdicts]]:
    """Row numbers with their verdicts. An uncovered row that the model refuses is left out."""
    if len(covered):
        yield covered, model.predict(batch[covered], eps=eps, outputs=outputs)
    waiting = [uncovered]
    while waiting:
        if not len(rows := waiting.pop()):
            continue
        try:
            yield rows, model.predict(batch[rows], eps=eps)
        except GuardError as error:
            cause = error.__cause__
            if (
                isinstance(cause, grpc.RpcError)
                and cause.code() != grpc.StatusCode.INVALID_ARGUMENT
            ):
                raise
            waiting += np.array_split(rows, 2) if len(rows) > 1 else []
