"""What figures about single rows give away, and coarser forms of them that do not.

A row's digest, margin or score is a function of the row. Where few rows are possible, as in a
narrow table, someone who holds the model can try them all, and keep those that give that figure.
"""

from collections.abc import Callable, Mapping

import numpy as np

from guard.tensors import Array

_UNGUESSABLE_BITS = 128
_FIGURE_DIGITS = 2
_RULE_DIGITS = 3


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


def coarse(values: Array, cut: float) -> Array:
    """Distances to two significant digits, each still on its side of `cut`."""
    rounded = _to_digits(values, _FIGURE_DIGITS, np.rint).astype(values.dtype)
    just_above = np.nextafter(cut, np.inf, dtype=values.dtype)
    sided: Array = np.where(values <= cut, rounded.clip(max=cut), rounded.clip(min=just_above))
    return sided


def coarse_rules(table: Mapping[str, Array], eps: float) -> dict[str, Array]:
    """A table of `Rules` whose steps and thresholds are round numbers, and no rows' own figures.

    No threshold falls, so the promise holds at every eps that the new table spans.
    """
    steps = table["eps"]
    ends = [_to_digits(steps, _RULE_DIGITS, way) for way in (np.floor, np.ceil)]
    grid = np.unique(np.concatenate([*ends, [eps]]).astype(np.float32))
    grid = grid[(grid >= steps[0]) & (grid <= steps[-1])]
    first = steps.searchsorted(grid, side="right") - 1
    after = np.append(steps.searchsorted(grid[1:]), first[-1] + 1)
    highest = np.array([table["threshold"][a:b].max() for a, b in zip(first, after, strict=True)])
    smooth = {name: np.interp(np.log(grid), np.log(steps), each) for name, each in table.items()}
    thresholds = np.maximum(_to_digits(highest, _RULE_DIGITS, np.ceil), highest)
    return smooth | {"eps": grid, "threshold": thresholds}


def _to_digits(values: Array, digits: int, way: Callable[[Array], Array]) -> Array:
    """0, infinity, and the float32 maximum that marks an exempt row stay as they are."""
    rounded = values.astype(float)
    plain = (rounded > 0) & (rounded < np.finfo(np.float32).max)
    per_unit = 10 ** (digits - 1 - np.floor(np.log10(rounded[plain])))
    rounded[plain] = way(rounded[plain] * per_unit) / per_unit
    return rounded
