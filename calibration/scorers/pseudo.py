"""Training the pseudo-margin (Ngnawé et al., arXiv 2406.18451).

Two things make a few thousand rows enough. Each row teaches the true slope toward several rivals,
beside its one margin. And margins are learned by rank, on the logit margin's own scale: where the
two are far from proportional, a plain regression spends the network on that curve, and ranks worse
than no network at all.

With hundreds of classes, a few thousand rows say little of each. The head then learns from the
principal components of its input and from each row's nearest rivals, and the classes share a part.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy.stats import rankdata
from sklearn.utils.extmath import randomized_svd
from torch import Tensor
from torch.nn.functional import smooth_l1_loss

from calibration.scorers.head import Head
from calibration.scorers.link import Link
from calibration.stats.evaluation import is_measured
from guard.detection.verdicts import logit_margin
from guard.tensors import Array

_STEPS = 400
_BATCH_ROWS = 512
_LEARNING_RATE = 0.01
_WEIGHT_DECAY = 1.5
_HUBER_WIDTH = 0.1  # In log margin. Past a 10% error, a row pulls no harder.
_SLOPES_SHARE = 0.5  # Of the loss.
_FAR_RIVALS_FADE = 3  # A rival's weight falls with this root of its distance.
_MANY_CLASSES = 64
_NEAREST_RIVALS = 16
_COMPONENTS = 64
_COMPONENTS_LENGTH = 3
_FIRST_WEIGHTS = 0.2


@dataclass(frozen=True)
class Lessons:
    """Rows to learn from."""

    logits: Array  # [N, classes]
    features: Array  # [N, features], with no columns where there are none.
    slopes: Array  # [N, classes]: the dual norm of each gap's gradient, or 0 if not measured.
    margin: Array

    def __getitem__(self, index: Array) -> Self:
        return type(self)(*(getattr(self, field.name)[index] for field in fields(self)))

    def without_features(self) -> Self:
        return replace(self, features=self.features[:, :0])


@dataclass(frozen=True)
class Pseudo:
    head: Head
    graph: bytes


def fit_pseudo(lessons: Lessons, rng: np.random.Generator) -> Pseudo:
    usable = (logit_margin(lessons.logits) > 0) & is_measured(lessons.margin)
    usable &= np.isfinite(lessons.features).all(axis=1)
    if not usable.any():
        head = Head.untrained(lessons.logits, lessons.features[:, :0], rng)
        return Pseudo(head, head.export(Link(np.ones(1), np.ones(1))))
    lessons = lessons[usable]
    head = Head.untrained(lessons.logits, lessons.features, rng)
    evidence = torch.tensor(lessons.logits), torch.tensor(lessons.features)
    gaps, encoded = head.encode(*evidence)
    if gaps.shape[1] < _MANY_CLASSES:
        targets = _Targets.of(gaps, torch.tensor(lessons.slopes), lessons.margin)
        _train(head.parameters, lambda batch: head.correction(encoded[batch]), targets, rng)
    else:
        head = _train_narrow(head, gaps, encoded, lessons, rng)
    link = Link(head.score(*evidence).detach().numpy(), lessons.margin)
    return Pseudo(head, head.export(link))


class _Targets(NamedTuple):
    """In logs, with a row each. All but the margins have a column for each rival."""

    log_gaps: Tensor
    margins: Tensor  # The logit margin of the same rank.
    corrections: Tensor
    weights: Tensor

    @classmethod
    def of(cls, gaps: Tensor, slopes: Tensor, margin: Array) -> Self:
        log_gaps = gaps.log()
        ranks = torch.from_numpy(rankdata(margin, "min") - 1).long()
        margins = log_gaps.amin(1).sort().values[ranks]
        return cls(log_gaps, margins, *_true_corrections(log_gaps, slopes, margins))


def _train_narrow(
    head: Head, gaps: Tensor, encoded: Tensor, lessons: Lessons, rng: np.random.Generator
) -> Head:
    gaps, rivals = gaps.topk(_NEAREST_RIVALS, largest=False)
    targets = _Targets.of(gaps, torch.tensor(lessons.slopes).gather(1, rivals), lessons.margin)
    seed = int(rng.integers(1 << 32))
    _, _, axes = randomized_svd(encoded.numpy(), _COMPONENTS, n_iter=2, random_state=seed)
    basis = torch.tensor(axes.T)
    components = encoded @ basis
    # Gaps to a thousand classes would saturate the network, so they get the length of a few.
    scale = _COMPONENTS_LENGTH / components.square().sum(1).mean().sqrt()
    components *= scale
    weight = rng.normal(0, _FIRST_WEIGHTS, (len(axes), len(head.hidden_bias)))
    hidden_weight = torch.tensor(weight, dtype=torch.float32, requires_grad=True)
    shared = torch.zeros(len(head.hidden_bias), 1, requires_grad=True)

    def with_weights(hidden_weight: Tensor) -> Head:
        return replace(head, hidden_weight=hidden_weight, out_weight=head.out_weight + shared)

    def correction(batch: Tensor) -> Tensor:
        return with_weights(hidden_weight).correction(components[batch], rivals[batch])

    _train([hidden_weight, shared, *head.parameters[1:]], correction, targets, rng)
    return with_weights(scale * basis @ hidden_weight)


def _train(
    parameters: list[Tensor],
    correction: Callable[[Tensor], Tensor],
    targets: _Targets,
    rng: np.random.Generator,
) -> None:
    """`correction` is the head's for the rows of some numbers."""
    log_gaps, margins, corrections, weights = targets
    optimiser = torch.optim.AdamW(
        parameters, _LEARNING_RATE, weight_decay=_WEIGHT_DECAY, fused=True
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, _STEPS)
    with torch.enable_grad():
        for _ in range(_STEPS):
            batch = torch.from_numpy(rng.integers(len(margins), size=_BATCH_ROWS))
            guess = correction(batch)
            estimate = (log_gaps[batch] + guess).amin(1)
            on_margins = smooth_l1_loss(estimate, margins[batch], beta=_HUBER_WIDTH)
            errors = smooth_l1_loss(guess, corrections[batch], beta=_HUBER_WIDTH, reduction="none")
            on_slopes = (errors * weights[batch]).sum() / _BATCH_ROWS
            optimiser.zero_grad()
            on_margins.lerp(on_slopes, _SLOPES_SHARE).backward()
            optimiser.step()
            schedule.step()


def _true_corrections(log_gaps: Tensor, slopes: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The corrections that the slopes call for, on the targets' scale, and each one's weight."""
    known = slopes > 0
    log_distances = torch.where(known, log_gaps - slopes.log(), torch.inf)
    offset = (targets - log_distances.amin(1))[known.any(1)].median()
    weights = torch.softmax(-log_distances / _FAR_RIVALS_FADE, 1).nan_to_num(0)
    return torch.where(known, offset - slopes.log(), 0), weights
