"""Building the pseudo-margin's training set: rows, labelled with the slope toward each rival.

A slope is measured by one steepest step of eps, so a row needs no attack, and augmented rows are
cheap to label. Where the model has no gradients, or where those slopes rank the margins worse than
the logit margin does, the labels come from the attack's margins instead, and nothing is augmented.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from calibration.config import CalibrateSettings
from calibration.margins.threats.threat_model import ThreatModel
from calibration.progress import progress_bar
from calibration.running.tasks import StepSlopes
from calibration.running.work import Work
from calibration.scorers.augmentation import Augmenter
from calibration.scorers.head import HeadInputs
from calibration.scorers.inputs import ScorerInputs
from calibration.scorers.pseudo import FOLDS, TrainingSet
from calibration.scorers.runner import ScorerRunner
from calibration.stats.evaluation import is_measured, kendall_tau
from guard.detection.scorers import gap_count
from guard.tensors import Array

# A new row costs about a fifteenth of an attack. There are this many for each fitting row, and as
# many as fill this many passes, and a quarter of that where the attack is a short one.
_COPIES, _PASSES, _SHORT_ATTACK = 10, 400, 0.25
_MOST_ROWS = 20_000
_MOST_VALUES = 1 << 24
_CHUNK_ROWS = 64
# A new row's rival gets no step past this many times eps, at this quantile of the slopes.
_REACH, _STEEP = 1.8, 0.9
_ROWS_FOR_RIVALS = 200
_MISJUDGED, _MOST_MISJUDGED_ROWS = 1.15, 0.01  # Too far by that factor, on that share of the rows.
_TAU_ERROR = 0.3  # Over the root of the row count, this is about the error of two taus' difference.


def build_training_set(
    work: Work,
    scorer_runner: ScorerRunner,
    scorer_inputs: ScorerInputs,
    fit: Array,
    margin: Array,
    settings: CalibrateSettings,
    rng: np.random.Generator,
) -> TrainingSet:
    """The training set from the rows at `fit`, whose margins are `margin`, and from no others."""
    problem, geometry = work.problem, scorer_inputs.geometry
    threat = ThreatModel.of(settings.norm, problem.preprocessing)
    if problem.has_gradients and not problem.classifier.is_large:
        rivals = _rivals_needed(work, threat, settings.eps, geometry.rivals, fit)
        geometry = replace(geometry, rivals=rivals)
    size = min(_CHUNK_ROWS, work.rows_per_pass)
    folds = rng.permutation(len(fit)) % FOLDS

    def measure(
        task: StepSlopes | None, chunks: Iterable[Array], rows: int
    ) -> tuple[HeadInputs, Tensor]:
        observed: list[HeadInputs] = []

        def observing() -> Iterator[Array]:
            for x in chunks:
                tensors = scorer_runner.logits_and_features(
                    problem.imported.tensor(x), scorer_inputs.features
                )
                observed.append(HeadInputs.of(geometry, *map(torch.from_numpy, tensors)))
                advance(len(x))
                yield x

        with progress_bar("Measuring slopes", rows, shown=work.progress) as advance:
            if task is None:
                slopes = [np.zeros((len(x), geometry.rivals), np.float32) for x in observing()]
            else:
                results = dict(work.runner.map(task, observing()))
                slopes = [results[number].figures for number in range(len(results))]
        return _joined(observed), torch.from_numpy(np.concatenate(slopes)) * settings.eps

    task = StepSlopes(threat, settings.eps, geometry.rivals) if problem.has_gradients else None
    chunks = (problem.rows(fit[start : start + size]) for start in range(0, len(fit), size))
    rows, slopes = measure(task, chunks, len(fit))
    if not _slopes_rank_well(rows.gaps, slopes, margin):
        slopes = slopes_from_margins(rows.gaps, margin, settings.eps)
        return TrainingSet(geometry, rows, slopes, folds, len(fit))

    count = _augmented_count(problem.classifier.rows_per_pass, rows, settings.only_eps) // FOLDS
    if not count:
        return TrainingSet(geometry, rows, slopes, folds, len(fit))
    augmenter = Augmenter(problem, fit, rng)
    made = chain(*(augmenter.rows(fit[folds == fold], count, size) for fold in range(FOLDS)))
    max_gap = _REACH * float(np.quantile(slopes[slopes > 0].numpy(), _STEEP))
    task = StepSlopes(threat, settings.eps, geometry.rivals, max_gap)
    more_rows, more_slopes = measure(task, made, FOLDS * count)
    folds = np.append(folds, np.arange(FOLDS).repeat(count))
    return TrainingSet(
        geometry, _joined([rows, more_rows]), torch.cat([slopes, more_slopes]), folds, len(fit)
    )


def _rivals_needed(work: Work, threat: ThreatModel, eps: float, least: int, fit: Array) -> int:
    """How many rivals the head looks at: `least`, or more if a later one is often the nearest."""
    problem = work.problem
    most = gap_count(problem.rule, problem.model.spec.classes)
    if most == least:
        return least
    some = work.subsample(fit, _ROWS_FOR_RIVALS)
    gaps, _ = problem.rule.nearest_gaps(problem.logits[some], most)
    slopes = work.run(StepSlopes(threat, eps, most), some)
    distances = np.divide(gaps, slopes, out=np.full_like(slopes, np.inf), where=slopes > 0)
    nearest = np.minimum.accumulate(distances, axis=1)
    misjudged = np.mean(nearest > _MISJUDGED * nearest[:, -1:], axis=0)
    return max(least, 1 + int(np.sum(misjudged > _MOST_MISJUDGED_ROWS)))


def _augmented_count(rows_per_pass: int, rows: HeadInputs, only_eps: bool) -> int:
    """How many augmented rows to make of these."""
    count = min(_COPIES * len(rows.gaps), _PASSES * rows_per_pass, _MOST_ROWS)
    values = sum(each[0].numel() for each in rows)
    return min(int(count * (_SHORT_ATTACK if only_eps else 1)), _MOST_VALUES // values)


def _joined(parts: list[HeadInputs]) -> HeadInputs:
    return HeadInputs(*map(torch.cat, zip(*parts, strict=True)))


def _slopes_rank_well(gaps: Tensor, slopes: Tensor, margin: Array) -> bool:
    """Whether the gaps rank the margins about as well with these slopes as without, or better."""
    if not slopes.any():
        return False
    distance = (gaps / slopes).nan_to_num(torch.inf).amin(1)
    ours, plain = (kendall_tau(each.numpy(), margin) or 0 for each in (distance, gaps[:, 0]))
    return ours >= plain - _TAU_ERROR / math.sqrt(len(margin))


def slopes_from_margins(gaps: Tensor, margin: Array, eps: float) -> Tensor:
    """For all of a row's rivals, the slope that gives it the logit margin of its margin's rank.

    Where the two are far from proportional, a head that learned the margins themselves would be
    spent on that curve, and rank worse than no head at all.
    """
    least = gaps[:, 0].numpy()
    usable = (least > 0) & is_measured(margin)
    slopes = np.zeros(len(margin), np.float32)
    if usable.any():
        ordered = np.sort(least[usable])
        at_eps = ordered[min(len(ordered) - 1, int(np.sum(margin[usable] <= eps)))]
        ranks = np.sort(margin[usable]).searchsorted(margin[usable])
        slopes[usable] = least[usable] * at_eps / ordered[ranks]
    return torch.from_numpy(slopes)[:, None].expand_as(gaps)
