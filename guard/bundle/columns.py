"""What is known of each column of a table: its kind of values, and how it may change.

A row is numbers whatever its columns hold. A text is its index in the column's vocabulary, and a
missing value is NaN.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import repeat

import msgspec
import numpy as np

from guard.tensors import Array

UNKNOWN_TEXT = "<unknown to the guard>"  # Stands for any text outside a vocabulary.


class Tolerance(msgspec.Struct, frozen=True, omit_defaults=True):
    """How far a number may fall and rise at an eps of 1.

    In each direction, that is the greater of an amount and a fraction of the row's own value.
    """

    down: float = 0
    up: float = 0
    down_share: float = 0
    up_share: float = 0


class Column(msgspec.Struct, frozen=True, omit_defaults=True):
    """One column of a table, as a manifest stores it. The default is a continuous number.

    A cost is the size of a change in the norm, and a cost of None forbids that change.
    """

    integer: bool = False
    has_missing: bool = msgspec.field(default=False, name="gaps")  # Seen in calibration.
    vocabulary: tuple[str, ...] | None = msgspec.field(default=None, name="texts")
    categories: tuple[float, ...] | None = None  # The only values that it can be given.
    closed: bool = False  # The model has no answer for a value outside `categories`.
    seen: tuple[float, ...] | None = None  # The values in calibration. Any other is uncovered.
    category_cost: float | None = None
    missing_cost: float | None = None
    span: tuple[float, float] | None = None  # The range in which a missing value may be filled in.
    split: bool = False  # Trees split on its own numbers, with no encoder before them.
    marker: float | None = None  # An imputer takes this number for a missing value.
    tolerance: Tolerance | None = None  # Replaces the column's scale, unless that is 0.
    step: float | None = None  # Its changes are multiples of this.
    moves: tuple[tuple[float, float], ...] | None = None  # Its only changes of category: from, to.
    # Where only the data said that it is whole numbers, or never negative. A row that is otherwise
    # is uncovered, and is not refused.
    inferred_integer: bool = False
    inferred_minimum: bool = False

    @property
    def has_own_rules(self) -> bool:
        """Whether the column has a tolerance, a step or moves, beyond a scale and its costs."""
        return (self.tolerance, self.step, self.moves) != (None, None, None)

    @property
    def needs_search(self) -> bool:
        """Whether gradients cannot find the column's changes, or cannot pass through its values."""
        discrete = (self.vocabulary, self.category_cost, self.missing_cost, self.marker)
        return self.integer or self.has_missing or any(each is not None for each in discrete)

    def text(self, value: float) -> str:
        """The text that a code of this column stands for. NaN is the empty text."""
        vocabulary = self.vocabulary or ()
        if math.isnan(value):
            return ""
        return vocabulary[int(value)] if 0 <= value < len(vocabulary) else UNKNOWN_TEXT


def encode_texts(cells: Iterable[object], vocabulary: Sequence[str]) -> Array:
    """The code of each cell in a vocabulary, as `Vocabulary.encode` gives it."""
    return np.array(Vocabulary(vocabulary).encode(cells), np.float64)


class Vocabulary:
    """A text column's vocabulary, indexed once to encode many batches."""

    def __init__(self, vocabulary: Sequence[str]) -> None:
        self._places: dict[object, float] = {text: float(n) for n, text in enumerate(vocabulary)}
        self._places[""] = math.nan
        self._unknown = repeat(float(len(vocabulary)))

    def encode(self, cells: Iterable[object]) -> list[float]:
        """Each cell's index. An unknown text gets the vocabulary's length, an empty one NaN."""
        return list(map(self._places.get, cells, self._unknown))
