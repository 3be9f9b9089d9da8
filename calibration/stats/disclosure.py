"""Testing whether a row's digest gives the row away.

Where few rows are possible, as in a narrow table, someone can hash them all, and keep the matches.
Rows count as guessable if the entropies of their columns add up to less than 128 bits. Their bundle
then holds only the short digests of `calibration.audit.overlap`.
"""

import numpy as np

from guard.tensors import Array

_UNGUESSABLE_BITS = 128


def are_guessable(sample: Array) -> bool:
    """Whether every row like these [rows, features] could be tried, by their columns' entropies.

    Each is the collision entropy, which is at most Shannon's. A column whose values never repeat
    counts as if two did. Related columns are counted twice, which the wide limit allows for.
    """
    ordered = np.sort(np.nan_to_num(sample, nan=np.inf), axis=0)
    place = np.arange(len(ordered))[:, None]
    starts_a_run = np.r_[np.ones_like(ordered[:1], bool), ordered[1:] != ordered[:-1]]
    equal_pairs = (place - np.maximum.accumulate(place * starts_a_run)).sum(axis=0)
    pairs = max(1, len(ordered) * (len(ordered) - 1) // 2)
    return bool(np.log2(pairs / np.maximum(equal_pairs, 1)).sum() < _UNGUESSABLE_BITS)
