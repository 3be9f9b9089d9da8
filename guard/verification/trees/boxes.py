"""Boxes: the sets of rows that branch and bound works on.

A box has a set of cells for each feature. `Forest` says what a cell is.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from guard.tensors import Array

NO_CELL = np.iinfo(np.int32).max  # An empty range has this as `low`, and -1 as `high`.
MISSING_BIT = np.uint64(1)  # In a feature's first word. Its cell k is bit k + 1.
WORD_BITS = 64


@dataclass
class Boxes:
    """A batch of boxes.

    A feature's set is a range of cells if the trees only compare that feature with thresholds. It
    is a bit set if they also test the feature for equality or look it up. A missing value is always
    a bit.
    """

    low: Array  # [features, boxes]. Cells are numbered through all features.
    high: Array
    bits: Array  # Uint64 [features, boxes, words]. There is no word if no set ever needs one.

    def __len__(self) -> int:
        return int(self.low.shape[1])

    def take(self, index: Array) -> Self:
        return type(self)(
            self.low.take(index, 1), self.high.take(index, 1), self.bits.take(index, 1)
        )

    def with_some(self, index: Array, others: Self) -> Self:
        """A copy in which `others` replace the boxes at `index`, which is ascending."""
        if len(index) == len(self):
            return others
        low, high, bits = self.low.copy(), self.high.copy(), self.bits.copy()
        low[:, index], high[:, index], bits[:, index] = others.low, others.high, others.bits
        return type(self)(low, high, bits)

    def __and__(self, other: Self) -> Self:
        low = np.maximum(self.low, other.low)
        high = np.minimum(self.high, other.high)
        return type(self)(low, high, self.bits & other.bits)

    def where(self, mask: Array, other: Self) -> Self:
        """These sets where `mask` [features, boxes] holds, and the other's elsewhere."""
        low = np.where(mask, self.low, other.low)
        high = np.where(mask, self.high, other.high)
        return type(self)(low, high, np.where(mask[..., None], self.bits, other.bits))

    def nonempty(self) -> Array:
        """Bool [features, boxes]: whether each feature's set holds a cell or a missing value."""
        return with_bits(self.low <= self.high, self.bits)


def with_bits(mask: Array, bits: Array) -> Array:
    """Set `mask` in place wherever `bits` [..., words] has a bit set, and return it."""
    for word in range(bits.shape[-1]):
        mask |= bits[..., word] != 0
    return mask


def pack(members: Array, words: int) -> Array:
    """Pack the last axis of the booleans `members` into uint64 [..., words]."""
    padded = np.zeros((*members.shape[:-1], words * WORD_BITS), bool)
    padded[..., : members.shape[-1]] = members
    return np.packbits(padded, axis=-1, bitorder="little").view("<u8")


def unpack(bits: Array) -> Array:
    """The inverse of `pack`: bool [..., 64 * words]."""
    as_bytes = np.ascontiguousarray(bits, "<u8").view(np.uint8)
    return np.unpackbits(as_bytes, axis=-1, bitorder="little").view(bool)
