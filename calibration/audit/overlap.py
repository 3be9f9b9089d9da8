"""Recognising, among an audit's rows, those that the bundle was calibrated on.

The rows that set the threshold would pass any audit of it, so an audit leaves them out. They are
known by their digests, which depend on neither their order nor the format of their file.

Where rows could be guessed from their digests (`calibration.stats.disclosure`), the whole digests
lie beside the bundle, in BUNDLE.margins.npz. The bundle itself then has `digests.npz`, in the
format `margin-guard-digests`, version 1: a JSON `header`, and the fields of `CalibrationRows`.
Those digests are so short that up to an eighth of all other rows match too. A hash chooses which,
so leaving them out widens the audit's intervals and biases nothing.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from calibration.data.numpy_files import DAMAGED
from calibration.data.result_files import header, table_npz
from guard.bundle.folder import DIGESTS, MARGINS, beside
from guard.tensors import Array

_KEY_BITS = 64
_SHORT_KEYS_A_ROW = 8  # At least this many values for each distinct row, and under twice as many.
_RECURRING_SHARE = 0.01  # Where fewer rows repeat others, leaving out every match biases no more.
_PERMUTATIONS = 999
_UNREADABLE = (OSError, KeyError, TypeError, *DAMAGED)


@dataclass(frozen=True)
class CalibrationRows:
    """The rows of a calibration: `keys` holds the first `bits` of each row's digest, sorted."""

    keys: Array
    bits: int
    distinct_rows: int

    @classmethod
    def of(cls, digests: Sequence[bytes], bits: int = _KEY_BITS) -> Self:
        return cls(np.sort(_keys(digests, bits)), bits, len(set(digests)))

    @classmethod
    def blurred(cls, digests: Sequence[bytes]) -> Self:
        """The rows by digests so short that one in 8 to 16 of all other rows matches too."""
        return cls.of(digests, math.ceil(math.log2(_SHORT_KEYS_A_ROW * len(set(digests)))))

    @classmethod
    def read(cls, bundle: Path) -> Self | None:
        """The calibration rows of the bundle in that folder, or None if it has lost their record.

        Whole digests are used where the bundle has them, or where its own margin file lies beside
        it. Otherwise the short ones in `digests.npz` are.
        """
        if (own := _digests_in(bundle / MARGINS)) is not None:
            return cls.of(own)
        try:
            with (
                (bundle / DIGESTS).open("rb") as stream,
                np.load(stream, allow_pickle=False) as file,
            ):
                short = cls(file["keys"], int(file["bits"]), int(file["distinct_rows"]))
        except _UNREADABLE:
            return None
        whole = _digests_in(beside(bundle, MARGINS))
        if whole is not None and np.array_equal(cls.of(whole, short.bits).keys, short.keys):
            return cls.of(whole)
        return short

    def to_npz(self) -> bytes:
        return table_npz(vars(self), header("digests"))

    def among(self, digests: Sequence[bytes]) -> Array:
        """A mask over `digests` that marks the rows to leave out of an audit.

        If at most 1% of the calibration rows repeat another, every match is left out. Where inputs
        recur, new traffic equals calibration rows by chance, and an audit without those would judge
        the rare inputs alone. So rows then go only while more match than chance explains, and each
        calibration row takes one copy with it. The price is that some calibration rows can go
        unnoticed, the more easily the fewer distinct rows there are.
        """
        keys = _keys(digests, self.bits)
        if len(self.keys) - self.distinct_rows <= _RECURRING_SHARE * len(self.keys):
            return np.isin(keys, self.keys)
        values, kinds = np.unique(np.append(keys, self.keys), return_inverse=True)
        kind, own_kind = np.split(kinds, [len(keys)])
        theirs, ours = (np.bincount(each, minlength=len(values)) for each in (kind, own_kind))
        left = theirs
        while _overlap_beyond_chance(ours, left):
            left = np.maximum(left - ours, 0)
        order = kind.argsort(kind="stable")
        copy_number = np.empty(len(kind), int)
        copy_number[order] = np.arange(len(kind)) - kind[order].searchsorted(kind[order])
        leave_out: Array = copy_number < (theirs - left)[kind]
        return leave_out


def _overlap_beyond_chance(first: Array, second: Array) -> bool:
    """Whether two samples, given as counts of each input, share rows: a permutation test at 0.1%.

    Two independent samples of the same traffic are a random split of their union. Samples that
    share rows have more in common than any of many such splits.
    """
    if not np.minimum(first, second).any():
        return False
    repeats = first + second > 1
    pooled = (first + second)[repeats]
    with_singles = np.append(pooled, (first + second)[~repeats].sum())

    def common(counts: Array) -> float:
        """The overlap, with each input weighted alike so that popular ones do not hide the rare."""
        return float((np.minimum(counts, pooled - counts) / pooled).sum())

    rng, seen = np.random.default_rng(0), common(second[repeats])
    splits = (
        rng.multivariate_hypergeometric(with_singles, second.sum()) for _ in range(_PERMUTATIONS)
    )
    return all(common(split[:-1]) < seen for split in splits)


def _keys(digests: Sequence[bytes], bits: int) -> Array:
    first = np.frombuffer(b"".join(each[: _KEY_BITS // 8] for each in digests), ">u8")
    return first.astype(np.uint64) >> np.uint64(_KEY_BITS - bits)


def _digests_in(margin_file: Path) -> list[bytes] | None:
    try:
        with margin_file.open("rb") as stream, np.load(stream, allow_pickle=False) as file:
            return list(map(bytes, file["row_digest"]))
    except _UNREADABLE:
        return None
