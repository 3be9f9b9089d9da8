"""Turning labels, as users keep them, into the model's class numbers.

Margins need no labels. They serve to report accuracy, and to show up mistakes before the attack.
"""

import re
from collections.abc import Sequence

import numpy as np

from calibration.data.reading import as_name, text_array
from guard.errors import GuardError
from guard.tensors import Array

_SURPRISE = 4  # Standard errors, in any one class's count.
_NOTABLE_SHIFT = 0.1  # The share of rows that would have to change class.


def class_numbers(y: Array | None, rows: int) -> tuple[Array | None, list[str] | None]:
    """The labels `y` as int64, and the name of each number if the labels were text.

    Text is numbered in sorted order, as scikit-learn and torchvision do. One-hot rows become class
    numbers, and several labels a row stay [rows, labels] of 0 and 1.
    """
    if y is None:
        return None, None
    if y.ndim == 2 and len(y) == rows and y.shape[1] > 1 and _is_binary(y):
        if (y.sum(axis=1) != 1).any():
            return y.astype(np.int64), None
        y = y.argmax(axis=1)
    if y.shape not in ((rows,), (rows, 1)):
        raise GuardError(
            f"the labels y have shape {list(y.shape)}, but x has {rows} rows; "
            "give one class a row, or leave y out"
        )
    if y.dtype.kind in "OUST":
        cells = y.reshape(rows).tolist()
        texts = (cell.decode(errors="replace") if type(cell) is bytes else cell for cell in cells)
        names, numbers = np.unique(text_array(texts), return_inverse=True)
        if not all(name.isascii() and name.isdecimal() and len(name) < 10 for name in names):
            return numbers, list(map(as_name, names))
        y = names.astype(np.int64)[numbers]
    if y.dtype.kind not in "fiub" or not np.all(np.isfinite(y) & (y == np.floor(y))):
        raise GuardError("the labels y are not whole numbers; give classes, or leave y out")
    return y.reshape(rows).astype(np.int64), None


def match_labels(
    labels: Array, names: Sequence[str] | None, classes: int, own: Sequence[int | str] | None
) -> Array | None:
    """The labels as places in the model's output, or None if that cannot be told.

    `names` are from `class_numbers`, and `own` is what the model calls its `classes`, if it says.

    Labels are matched by name where the model has all their names. Otherwise numbers are the
    classes, and text goes by its sorted order if there is a label for each class.
    """
    values, which = np.unique(labels, return_inverse=True)
    seen = [str(value) if names is None else names[value] for value in values.tolist()]
    places = {str(label): place for place, label in enumerate(own or ())}
    matched: Array | None = None
    if places.keys() >= set(seen):
        matched = np.array([places[name] for name in seen])[which]
    elif len(names) == classes if names is not None else values[0] >= 0 and values[-1] < classes:
        matched = labels
    elif names is None and len(values) == classes:  # Such as 1 to K, or -1 and 1.
        matched = which
    elif names is None and np.mean((labels >= 0) & (labels < classes)) > 0.5:
        matched = labels  # The rest, such as a mark for "unknown", count as misclassified.
    return matched


def by_their_numbers(names: Sequence[str]) -> list[str]:
    """The names in natural sort order, in which class2 comes before class10."""

    def parts(name: str) -> list[str | int]:
        pieces = re.split("([0-9]{1,9})", name)
        return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)]

    return sorted(names, key=parts)


def is_lopsided(labels: Array, kept: int) -> bool:
    """Whether the first `kept` labels have other class shares than all do, beyond chance."""
    _, which, counts = np.unique(labels, return_inverse=True, return_counts=True)
    expected = counts / len(labels) * kept
    found = np.bincount(which[:kept], minlength=len(counts))
    excess = np.abs(found - expected)
    surprising = excess > _SURPRISE * np.sqrt(expected * (1 - kept / len(labels)) + 1)
    loses_a_class = (surprising & (2 * found < expected)).any()
    return bool(loses_a_class or excess[surprising].sum() > _NOTABLE_SHIFT * kept)


def _is_binary(y: Array) -> bool:
    return y.dtype.kind in "fiub" and bool(np.isin(y, (0, 1)).all())
