"""Training the pseudo-margin (Ngnawé et al., arXiv 2406.18451) on the slopes toward rivals."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import smooth_l1_loss

from calibration.scorers.geometry import Geometry
from calibration.scorers.head import Head, HeadInputs
from guard.tensors import Array

FOLDS = 3
_BATCH_ROWS = 256
_EPOCHS = 16
# By whether rows were augmented. Otherwise they are few, and their labels noisy.
_LEAST_STEPS = {True: 120, False: 400}
_STEPS_TO_VALIDATE = {True: 150, False: 250}
_WEIGHT_DECAY = {True: 0.1, False: 1.0}
_MOST_STEPS = {True: 1400, False: 400}  # By whether there are features to learn from.
_LEARNING_RATE = 0.01
_HUBER_WIDTH = 0.05  # In log slope. Past an error of 5%, the loss is linear.
_NEAR_EPS = 2  # In log distance: the width of the bell that weights the rows around eps.
_FAR_ROWS_WEIGHT = 0.1


@dataclass(frozen=True)
class TrainingSet:
    """The rows that a head learns from: first the data's `originals`, then augmented ones."""

    geometry: Geometry
    rows: HeadInputs
    slopes: Tensor  # [N, rivals], in logits for each eps of distance. 0 where none was measured.
    folds: Array  # [N]. An augmented row is in the fold of all the rows that it is made of.
    originals: int

    def with_features(self, count: int | None) -> Self:
        """This training set with only the first `count` features."""
        return replace(self, rows=self.rows._replace(features=self.rows.features[:, :count]))

    def distances(self, head: Head) -> Array:
        """The head's distances [originals, rivals] of the original rows, in multiples of eps."""
        return head.distances(self.rows.take(slice(self.originals))).numpy()


def fit_head(
    training_set: TrainingSet, rng: np.random.Generator, left_out: int | None = None
) -> Head:
    """The head, trained on all the rows, or briefly on all the folds but `left_out`.

    The loss is Huber's on the log slopes. It weights each row's nearest rivals most, and batches
    favour the rows whose distance is near eps.
    """
    rows, slopes = training_set.rows, training_set.slopes
    known = (slopes > 0) & slopes.isfinite() & (rows.gaps > 0) & rows.gaps.isfinite()
    usable = known.any(1) & rows.features.isfinite().all(1) & rows.scores.isfinite().all(1)
    usable &= torch.from_numpy(training_set.folds != left_out)
    if not usable.any():
        blank = HeadInputs(*(torch.ones_like(each[:1]) for each in rows))
        return Head(training_set.geometry, blank, torch.ones(1), rng)
    rows, known = rows.take(usable), known[usable]
    slopes = slopes[usable].where(known, 0)
    head = Head(training_set.geometry, rows, slopes, rng)

    log_slopes = slopes.log().where(known, 0)
    log_distances = (rows.gaps.log() - log_slopes).where(known, torch.inf)
    by_rival = torch.softmax(-log_distances, 1)
    by_row = _FAR_ROWS_WEIGHT + torch.exp(-0.5 * (log_distances.amin(1).double() / _NEAR_EPS) ** 2)
    augmented = len(training_set.folds) > training_set.originals
    steps = max(_LEAST_STEPS[augmented], math.ceil(_EPOCHS * len(slopes) / _BATCH_ROWS))
    most = _MOST_STEPS[head.features > 0] if left_out is None else _STEPS_TO_VALIDATE[augmented]
    batches = rng.choice(
        len(slopes), (min(steps, most), _BATCH_ROWS), p=(by_row / by_row.sum()).numpy()
    )

    encoded = head.encode(rows)

    def loss(batch: Tensor) -> Tensor:
        guess = head.log_slopes(encoded.take(batch))
        errors = smooth_l1_loss(guess, log_slopes[batch], beta=_HUBER_WIDTH, reduction="none")
        return (errors * by_rival[batch]).sum() / _BATCH_ROWS

    _train(head, loss, torch.from_numpy(batches), augmented)
    return head


def cross_validate(
    training_set: TrainingSet, rng: np.random.Generator, advance: Callable[[int], object] = int
) -> Array:
    """The distances [originals, rivals], each from a head that saw nothing made of that row.

    `advance` is called with 1 for each head that is trained.
    """
    folds = training_set.folds[: training_set.originals]
    distances = np.empty((len(folds), training_set.geometry.rivals), np.float32)
    for fold in range(FOLDS):
        head = fit_head(training_set, rng, fold)
        distances[folds == fold] = training_set.distances(head)[folds == fold]
        advance(1)
    return distances


def _train(head: Head, loss: Callable[[Tensor], Tensor], batches: Tensor, augmented: bool) -> None:
    parameters = [each.requires_grad_() for each in (*head.weights, *head.biases)]
    groups = [
        {"params": head.weights, "weight_decay": _WEIGHT_DECAY[augmented]},
        {"params": head.biases, "weight_decay": 0},
    ]
    optimiser = torch.optim.AdamW(groups, _LEARNING_RATE, fused=True)
    with torch.enable_grad():
        for step, batch in enumerate(batches):
            for group in optimiser.param_groups:
                group["lr"] = _LEARNING_RATE * (1 - step / len(batches))
            optimiser.zero_grad()
            loss(batch).backward()
            optimiser.step()
    for each in parameters:
        each.requires_grad_(False).grad = None
