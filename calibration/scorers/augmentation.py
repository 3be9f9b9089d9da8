"""Data augmentation for the pseudo-margin's head, from the fitting rows and no others.

The model itself labels each new row, so none is wrong. A row helps only if traffic could be like
it. So images are shifted, and half of them are mixed with another. They are mirrored only if the
model's decisions mostly survive that, and relit unless they are drawings on a plain background.
Other data is only mixed, as in mixup (Zhang et al., arXiv 1710.09412).
"""

from collections.abc import Iterator

import numpy as np

from calibration.inputs.problem import Problem
from guard.tensors import Array

_MOST_CHANNELS = 4
_LEAST_SIDE = 16
_SHIFT = 0.1  # The most, as a share of a side.
_MOST_MIXED = 0.5  # The greatest weight of the second row in a mix.
_CONTRAST, _BRIGHTNESS = 0.15, 0.05  # Standard deviations: of the log, and of the range.
_ROWS_TO_TRY = 64
_KEPT_DECISIONS = 0.6  # Mirroring suits photographs, and changes what digits and signs mean.
_DARK_SHARE = 0.25  # With this many pixels at a bound, an image is a drawing, which has no light.


class Augmenter:
    """Makes augmented rows. A sample of the rows at `index` decides which changes suit the data."""

    def __init__(self, problem: Problem, index: Array, rng: np.random.Generator) -> None:
        self._problem, self._rng = problem, rng
        self._limits = problem.preprocessing.limits()
        self._sides = _image_sides(problem)
        self._mirrors = self._relights = False
        if self._sides:
            some = np.sort(rng.permutation(index)[:_ROWS_TO_TRY])
            mirrored = self._arranged(np.flip(problem.dataset.x[some], self._sides[1]))
            decision = problem.rule.decide(problem.model.logits(problem.imported.tensor(mirrored)))
            kept = (decision == problem.prediction[some]).reshape(len(some), -1).all(axis=1)
            self._mirrors = bool(kept.mean() >= _KEPT_DECISIONS)
            at_a_bound = (mirrored == self._limits[0]) | (mirrored == self._limits[1])
            self._relights = bool(at_a_bound.mean() < _DARK_SHARE)
            self._range = float(np.ptp(mirrored))

    def rows(self, index: Array, count: int, size: int) -> Iterator[Array]:
        """Yield `count` rows made from those at `index`, in data units, as [size, features]."""
        rng = self._rng
        for start in range(0, count, size):
            rows = min(size, count - start)
            x = self._moved(rng.choice(index, rows))
            # An image is new enough once it is moved, so half of them stay unmixed.
            mixed = np.flatnonzero(rng.random(rows) < (0.5 if self._sides else 1))
            if len(mixed):
                share = rng.random((len(mixed), 1), np.float32) * np.float32(_MOST_MIXED)
                x[mixed] += share * (self._moved(rng.choice(index, len(mixed))) - x[mixed])
            if self._relights:
                contrast, brightness = rng.standard_normal((2, rows, 1), np.float32)
                gain, mean = np.exp(_CONTRAST * contrast), x.mean(axis=1, keepdims=True)
                x *= gain
                x += mean * (1 - gain) + _BRIGHTNESS * self._range * brightness
            yield x.clip(*self._limits, out=x)

    def _moved(self, index: Array) -> Array:
        """The rows at `index`, flat. Images all get one random shift, with reflected edges."""
        stored = self._problem.dataset.x[index]
        for axis in self._sides:
            side = stored.shape[axis]
            most = round(_SHIFT * side)
            start = self._rng.integers(2 * most + 1)
            places = np.pad(np.arange(side), most, "reflect")[start : start + side]
            if self._mirrors and axis == self._sides[1] and self._rng.random() < 0.5:
                places = places[::-1]
            stored = stored.take(places, axis)
        return self._arranged(stored)

    def _arranged(self, stored: Array) -> Array:
        rows = self._problem.preprocessing.arrange(stored)
        return np.array(rows, order="C").reshape(len(rows), -1)


def _image_sides(problem: Problem) -> tuple[int, ...]:
    """The axes of the height and the width among stored rows, or none unless they are images."""
    shape = problem.dataset.x.shape
    sides = tuple(axis for axis in range(1, len(shape)) if shape[axis] > _MOST_CHANNELS)
    if len(sides) != 2 or min(shape[axis] for axis in sides) < _LEAST_SIDE:
        return ()
    # A series [steps, features] has two sides as well, but neither pixels nor colours.
    has_colours = len(shape) == 4 and 3 in shape[1:]
    return sides if problem.dataset.white is not None or has_colours else ()
