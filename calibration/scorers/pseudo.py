"""Training the pseudo-margin (Ngnawé et al., arXiv 2406.18451).

Two things make a few thousand rows enough. Each row teaches the true slope toward several rivals,
beside its one margin. And margins are learned by rank, on the logit margin's own scale: where the
two are far from proportional, a plain regression spends the network on that curve, and ranks worse
than no network at all.
"""

from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np
import torch
from scipy.stats import rankdata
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
    _train(head, *head.encode(*evidence), lessons, rng)
    link = Link(head.score(*evidence).detach().numpy(), lessons.margin)
    return Pseudo(head, head.export(link))


def _train(
    head: Head, gaps: Tensor, encoded: Tensor, lessons: Lessons, rng: np.random.Generator
) -> None:
    log_gaps = gaps.log()
    ranks = torch.from_numpy(rankdata(lessons.margin, "min") - 1).long()
    targets = log_gaps.amin(1).sort().values[ranks]
    corrections, weights = _true_corrections(log_gaps, torch.tensor(lessons.slopes), targets)

    optimiser = torch.optim.AdamW(
        head.parameters, _LEARNING_RATE, weight_decay=_WEIGHT_DECAY, fused=True
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, _STEPS)
    with torch.enable_grad():
        for _ in range(_STEPS):
            batch = torch.from_numpy(rng.integers(len(gaps), size=_BATCH_ROWS))
            guess = head.correction(encoded[batch])
            estimate = (log_gaps[batch] + guess).amin(1)
            on_margins = smooth_l1_loss(estimate, targets[batch], beta=_HUBER_WIDTH)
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
