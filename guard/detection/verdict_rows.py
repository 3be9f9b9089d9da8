"""Selects rows from a batch's verdicts, and joins the verdicts of several batches."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np

from guard.detection.verdicts import Verdicts
from guard.tensors import Array

_COLUMNS = [field.name for field in fields(Verdicts) if field.name not in ("outputs", "request_id")]


def take(verdicts: Verdicts, rows: slice | Array) -> Verdicts:
    columns = {name: getattr(verdicts, name) for name in _COLUMNS}
    own = {name: array[rows] for name, array in columns.items() if array is not None}
    outputs = {name: array[rows] for name, array in verdicts.outputs.items()}
    return replace(verdicts, outputs=outputs, **own)


def concatenate(parts: Sequence[Verdicts]) -> Verdicts:
    if any(part.why_uncovered is not None for part in parts):
        parts = [
            replace(part, why_uncovered=np.zeros(len(part), np.uint8))
            if part.why_uncovered is None
            else part
            for part in parts
        ]
    first = parts[0]
    names = [name for name in _COLUMNS if all(getattr(part, name) is not None for part in parts)]
    columns: dict[str, Any] = {
        name: np.concatenate([getattr(part, name) for part in parts]) for name in names
    }
    outputs = {name: np.concatenate([p.outputs[name] for p in parts]) for name in first.outputs}
    return replace(first, outputs=outputs, **columns)
