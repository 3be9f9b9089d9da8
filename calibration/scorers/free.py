"""Choosing the free scorer: the logit margin, or a head on the features that pay for their cost.

Up to three heads are cross-validated: on the logits alone, on the penultimate features, and on
summaries of earlier layers too. A richer one is taken if `Validation.pays` says so and it stays
within `FREE_BUDGET`. `auto` then keeps the head only if `Validation.is_better` prefers it to the
logit margin.
"""

from typing import NamedTuple

import numpy as np

from calibration.config import CalibrateSettings
from calibration.progress import progress_bar
from calibration.scorers.candidate import Candidate, FreeScore
from calibration.scorers.costs import FREE_BUDGET, Cost
from calibration.scorers.head import Head
from calibration.scorers.inputs import ScorerInputs
from calibration.scorers.pseudo import FOLDS, TrainingSet, cross_validate, fit_head
from calibration.scorers.quantile_map import QuantileMap
from calibration.scorers.runner import Exposed, ScorerRunner
from calibration.scorers.validation import Validation
from guard.detection.scorers import ScorerGraphs
from guard.tensors import Array


class FreeScores(NamedTuple):
    """The best head, the best free scorer of either kind, and the best that reads only logits."""

    pseudo: FreeScore
    best: FreeScore
    logits_only: FreeScore


class _Tried(NamedTuple):
    """A kind of head, and its cross-validated margins [N, rivals]."""

    exposed: Exposed
    training_set: TrainingSet
    margins: Array

    @property
    def scores(self) -> Array:
        scores: Array = self.margins.min(axis=1)
        return scores


def learn_free_scores(
    training_set: TrainingSet,
    logit: FreeScore,
    scorer_inputs: ScorerInputs,
    scorer_runner: ScorerRunner,
    validation: Validation,
    settings: CalibrateSettings,
    progress: bool = False,
) -> FreeScores:
    """Train the heads, and choose between them and the logit margin.

    `validation` and `logit` cover the fitting rows, without the augmented ones.
    """
    plain, *richer = _cross_validated(training_set, scorer_inputs, validation, progress)
    if settings.features == "auto":
        best = _best_for_cost([plain, *richer], scorer_inputs, scorer_runner, validation)
    else:  # A tensor that the user named needs no proof.
        best = [plain, *richer][-1]

    def is_kept(tried: _Tried) -> bool:
        forced = settings.scorer == "pseudo"
        return forced or validation.is_better(tried.scores, logit.margins[:, 0])

    is_plain_kept = is_kept(plain)
    is_best_kept = is_plain_kept if best is plain else is_kept(best)
    if is_plain_kept and not is_best_kept:
        best, is_best_kept = plain, True
    pseudo = _trained(best, validation)
    logits_only = logit
    if is_plain_kept:
        logits_only = pseudo if best is plain else _trained(plain, validation)
    return FreeScores(pseudo, pseudo if is_best_kept else logit, logits_only)


def _cross_validated(
    training_set: TrainingSet, scorer_inputs: ScorerInputs, validation: Validation, progress: bool
) -> list[_Tried]:
    """Try a head on the logits, one on the penultimate features, and one on earlier layers too."""
    kinds = {Exposed(): training_set.with_features(0)}
    if (features := scorer_inputs.features) is not None:
        kinds[Exposed(features.without_layers())] = training_set.with_features(features.width)
        kinds[Exposed(features)] = training_set
    tried = []
    with progress_bar("Validating", FOLDS * len(kinds), unit="heads", shown=progress) as advance:
        for exposed, each in kinds.items():
            distances = np.nan_to_num(cross_validate(each, validation.rng, advance), posinf=0)
            quantile_map = QuantileMap(distances.min(axis=1), validation.margin)
            tried.append(_Tried(exposed, each, quantile_map(distances)))
    return tried


def _best_for_cost(
    heads: list[_Tried],
    scorer_inputs: ScorerInputs,
    scorer_runner: ScorerRunner,
    validation: Validation,
) -> _Tried:
    """The last head that pays for its added cost, where each reads more than the one before."""

    def passes(tried: _Tried) -> float:
        if scorer_inputs.gradients is None:  # Only such a graph is small and plain enough to count.
            return 1
        training_set = tried.training_set
        some = training_set.rows.take(slice(training_set.originals))
        head = Head(training_set.geometry, some, training_set.slopes, validation.rng)
        graph = head.export(QuantileMap(tried.scores, validation.margin))
        return Cost.of(scorer_runner, graph, tried.exposed).free_passes()

    best, best_cost = heads[0], passes(heads[0])
    for tried in heads[1:]:
        cost = passes(tried)
        if cost <= FREE_BUDGET and validation.pays(tried.scores, best.scores, cost / best_cost - 1):
            best, best_cost = tried, cost
    return best


def _trained(tried: _Tried, validation: Validation) -> FreeScore:
    """A kind of head as a scorer, trained on all folds."""
    head = fit_head(tried.training_set, validation.rng)
    quantile_map = QuantileMap(tried.training_set.distances(head).min(axis=1), validation.margin)
    candidate = Candidate(
        "pseudo", ScorerGraphs(head.export(quantile_map)), tried.exposed, head, tried.scores
    )
    return FreeScore(candidate, head.export(quantile_map, by_rival=True), tried.margins)
