"""A gradient-free search, which catches gradients that mislead the attack.

It holds the change a little shorter than the best example, and moves random windows of features
while that lowers the predicted class's lead, as the Square attack does for images (Andriushchenko
et al., arXiv 1912.00049). It asks only for logits, and only from the graph that is served.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from calibration.margins.attacks.best import Best, Rows
from calibration.margins.threats.balls import row_generator
from calibration.margins.threats.norms import Norm
from calibration.models.classifier import Classifier
from guard.tensors import Array

_SHRINK = 0.97  # It tries to beat the best example by this much.
_TRIALS = 32  # In one round.
_GAIN = 0.85  # A gain is a better example, or a lead cut to this share.
# It gives up after this many rounds without a gain, plus twice those that it took to get the
# last one. So it is brief where gradients are honest, and persists where they are not.
_PATIENCE = 6
MAX_ROUNDS = 600
MAX_ROUNDS_ON_A_LARGE_MODEL = 20  # That takes about as long as the attack did.
_NOISE_ROUNDS = 8
_OPEN = 1e20  # A feature with this much room has an open side.


class _Search:
    """The state of the search on one row, on the CPU."""

    def __init__(self, classifier: Classifier, row: Rows, norm: Norm) -> None:
        self._classifier, self._row, self._norm = classifier, row, norm
        self._rng = row_generator(row.x.numpy())
        self.best = Best(row, norm)

    def try_steps(self, steps: Tensor) -> Tensor:
        """Offer the steps to `best`, and return the lead that is left after each."""
        row = self._row
        logits = torch.from_numpy(self._classifier.served_logits(row.moved(steps).numpy()))
        index = torch.zeros(len(steps), dtype=torch.int64)
        self.best.offer(index, steps, self._norm.length(steps), logits)
        return row.criterion[index].lead(logits).nan_to_num(math.inf)

    def find_any(self) -> None:
        """Try noise of every size, from a thousandth of the data's range to all of it."""
        box, x = self._row.box, self._row.x
        span = float((box.high - box.low).max())
        if span > _OPEN:
            span = min(span, 8 * (float(self._row.space.step_of(x).abs().max()) or 1))
        sizes = span * torch.logspace(-3, 0, _TRIALS)[:, None]
        for _ in range(_NOISE_ROUNDS):
            signs = sum(self._windows() for _ in range(16)) + torch.zeros_like(x)
            self.try_steps(self._row.box.clip_(signs.sign() * sizes))

    def improve(self) -> None:
        """Shorten the best example, round by round, until the gains stop."""
        length, last_gain, last_left = math.inf, 0, math.inf
        rounds = MAX_ROUNDS_ON_A_LARGE_MODEL if self._classifier.is_large else MAX_ROUNDS
        for count in range(rounds):
            if self.best.length < length:
                if count:  # It may have leapt far past the boundary.
                    self.try_steps(self.best.step * torch.linspace(0.5, 0.995, _TRIALS)[:, None])
                length, last_gain = float(self.best.length), count
                step = self.best.step * _SHRINK
                left = last_left = float(self.try_steps(step)[0])
            elif left < _GAIN * last_left:
                last_gain, last_left = count, left
            elif count >= _PATIENCE + 3 * last_gain:
                return
            step, left = self._round(step, left, length * _SHRINK)

    def _round(self, step: Tensor, left: float, radius: float) -> tuple[Tensor, float]:
        """Try random moves, and the helpful ones together. Returns the best step and its lead."""
        moves = self._windows()
        # In Linf the best changes lie at corners. In the others, any size of move may help.
        shares = (
            2 * np.ones(_TRIALS) if self._norm.order == math.inf else self._log_uniform(0.03, 1)
        )
        moves *= (torch.from_numpy(shares).float() * radius / self._norm.length(moves))[:, None]
        trials = self._project(step + moves, radius)
        leads = self.try_steps(trials)
        together = (trials[leads < left] - step).sum(0)
        blends = self._project(step + together * torch.tensor([[1], [0.5], [0.25]]), radius)
        trials, leads = torch.cat([trials, blends]), torch.cat([leads, self.try_steps(blends)])
        chosen, least = int(leads.argmin()), float(leads.min())
        # A tie moves it too, so that it can wander across a plateau.
        return (trials[chosen, None], least) if least <= left else (step, left)

    def _project(self, steps: Tensor, radius: float) -> Tensor:
        return self._norm.project(steps, torch.full((len(steps),), radius), self._row.box)

    def _windows(self) -> Tensor:
        """Moves [trials, features], each +1 or -1 on a random block of the row, else 0."""
        shape = self._classifier.preprocessing.row_shape
        sides = self._log_uniform(0.5 / max(shape), 0.5)
        windows = self._rng.choice(np.array([-1, 1], np.float32), (_TRIALS, 1))
        for size in shape:
            width = np.ceil(sides * size).astype(int)[:, None]
            offset = np.arange(size) - self._rng.integers(size - width + 1)
            inside = ((offset >= 0) & (offset < width)).astype(np.float32)
            windows = (windows[:, :, None] * inside[:, None]).reshape(_TRIALS, -1)
        return torch.from_numpy(windows)

    def _log_uniform(self, low: float, high: float) -> Array:
        return np.exp(self._rng.uniform(math.log(low), math.log(high), _TRIALS))


def square_attack(classifier: Classifier, row: Rows, start: Tensor, norm: Norm) -> Tensor:
    """A class-changing step [1, features] that is shorter than `start`, or else NaN.

    `start` is the attack's step for this one row, and NaN if it has none.
    """
    # It must clear more than the attack aims at, or near a tie it would win by rounding alone.
    state = _Search(classifier, replace(row, clearance=3 * row.clearance), norm)
    if start.isfinite().all():
        state.best.step, state.best.length = start.clone(), norm.length(start)
    else:
        state.find_any()
    if state.best.length.isfinite():
        state.improve()
    unbeaten = state.best.length >= norm.length(start)
    return torch.where(unbeaten[:, None], math.nan, state.best.steps())
