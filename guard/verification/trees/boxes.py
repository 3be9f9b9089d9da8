"""Sets of rows that trees can tell apart: for each feature, a set of its cells."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from guard.tensors import Array

NO_CELL = np.iinfo(np.int32).max  # As `low`, with -1 as `high`, it is an empty range.
GAP_BIT = np.uint64(1)  # In a feature's first word. Its cell k is bit k + 1.
WORD_BITS = 64


@dataclass
class Boxes:
    """A set is a range of cells, where the trees only compare a feature with thresholds.

    It is bits where they also test it for equality or look it up. A missing value is always a bit.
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
        """A copy with the `others` at `index`, which rises."""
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
        """[features, boxes]."""
        return with_bits(self.low <= self.high, self.bits)


def with_bits(mask: Array, bits: Array) -> Array:
    """`mask`, also set where any bit of `bits` [..., words] is. It is changed in place."""
    for word in range(bits.shape[-1]):
        mask |= bits[..., word] != 0
    return mask


def pack(members: Array, words: int) -> Array:
    """Uint64 [..., words] from booleans [..., at most 64 a word]."""
    padded = np.zeros((*members.shape[:-1], words * WORD_BITS), bool)
    padded[..., : members.shape[-1]] = members
    return np.packbits(padded, axis=-1, bitorder="little").view("<u8")


def unpack(bits: Array) -> Array:
    as_bytes = np.ascontiguousarray(bits, "<u8").view(np.uint8)
    return np.unpackbits(as_bytes, axis=-1, bitorder="little").view(bool)
