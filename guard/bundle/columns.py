"""A table's columns as they really are: whole numbers, categories, text and gaps.

A row is numbers all the same. A text is its place in a list, and a gap is NaN.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import repeat

import msgspec
import numpy as np

from guard.tensors import Array

UNKNOWN_TEXT = "<unknown to the guard>"  # It stands for any text that is in no list.


class Tolerance(msgspec.Struct, frozen=True, omit_defaults=True):
    """How far a number may fall and rise at an eps of 1.

    Each way, that is the greater of an amount and a share of the row's own value.
    """

    down: float = 0
    up: float = 0
    down_share: float = 0
    up_share: float = 0


class Column(msgspec.Struct, frozen=True, omit_defaults=True):
    """By default a continuous one. A cost is a change's size in the norm; None forbids it."""

    integer: bool = False
    gaps: bool = False  # Calibration saw some.
    texts: tuple[str, ...] | None = None
    categories: tuple[float, ...] | None = None  # The only values that it can be given.
    closed: bool = False  # The model has no answer for any other.
    seen: tuple[float, ...] | None = None  # In calibration. Any other value is uncovered.
    category_cost: float | None = None
    missing_cost: float | None = None
    span: tuple[float, float] | None = None  # Where a missing value may appear.
    split: bool = False  # Trees split on its own numbers, with no encoder before them.
    marker: float | None = None  # An imputer takes this number for a missing value.
    tolerance: Tolerance | None = None  # In the place of its scale, unless that is 0.
    step: float | None = None  # Its changes are multiples of this.
    moves: tuple[tuple[float, float], ...] | None = None  # Its only changes of category: from, to.
    # Where only the data said that it is whole numbers, or never negative. A row that is otherwise
    # is uncovered, and is not refused.
    inferred_integer: bool = False
    inferred_minimum: bool = False

    @property
    def has_own_rules(self) -> bool:
        """Whether a scale and two costs fall short of saying how it may change."""
        return (self.tolerance, self.step, self.moves) != (None, None, None)

    @property
    def needs_search(self) -> bool:
        """Gradients cannot find its changes, or cannot pass through its values."""
        jumps = (self.texts, self.category_cost, self.missing_cost, self.marker)
        return self.integer or self.gaps or any(each is not None for each in jumps)

    def text(self, value: float) -> str:
        """Of a text column's value. A gap is the empty text."""
        texts = self.texts or ()
        if math.isnan(value):
            return ""
        return texts[int(value)] if 0 <= value < len(texts) else UNKNOWN_TEXT


def encode_texts(cells: Iterable[object], texts: Sequence[str]) -> Array:
    """Each one's place among `texts`, or the place past their end. An empty one is NaN."""
    return np.array(Vocabulary(texts).encode(cells), np.float64)


class Vocabulary:
    """A text column's list, indexed once for whoever encodes many batches with it."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._places: dict[object, float] = {text: float(n) for n, text in enumerate(texts)}
        self._places[""] = math.nan
        self._unknown = repeat(float(len(texts)))

    def encode(self, cells: Iterable[object]) -> list[float]:
        return list(map(self._places.get, cells, self._unknown))
