"""Choosing the eps at which about --flag-share of the rows are flagged.

The rows are split at random first, and only the fitting rows choose eps. So the held-out rows still
set the threshold under the usual guarantee. The share is an aim and no promise, because the
threshold depends on the few highest scores of the held-out brittle rows.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from calibration.config import CalibrateSettings
from calibration.margins.threats.threat_model import ThreatModel
from calibration.report.units import Unit
from calibration.running.measure import measure_by_attack
from calibration.running.triage import estimate_margins, first_order_margins
from calibration.running.work import Work
from calibration.scorers.candidate import Candidates
from calibration.scorers.inputs import ScorerInputs
from calibration.scorers.runner import ScorerRunner
from calibration.stats.flag_share import (
    check_fitting_rows,
    eps_for_share,
    held_out_for,
    split_at_random,
)
from calibration.stats.split import Split, can_learn
from calibration.stats.threshold import brittle_rows_needed
from calibration.workflows.fit import fit_candidates
from guard.bundle.decision import EXEMPT
from guard.detection.verdicts import logit_margin
from guard.errors import GuardError
from guard.tensors import Array

# PGD estimates a margin well near the eps that it runs at. Past these ratios it is run again.
_NEAR_ENOUGH = (0.5, 1.25)
_MOST_ROUNDS = 3
_ROWS_CHECKED = {False: 4, True: 1}  # For gradient masking, by whether the model is large.
_BRITTLE_OF_FLAGGED = 0.7  # A first guess.


class Choice(NamedTuple):
    """An eps, with the split and the scorers that go with it."""

    settings: CalibrateSettings  # With the eps.
    split: Split
    candidates: Candidates


def choose_eps(
    work: Work,
    scorer_inputs: ScorerInputs,
    margin: Array,
    settings: CalibrateSettings,
    share: float,
    rng: np.random.Generator,
) -> Choice:
    """Choose eps from `margin`, which has every row's measured margin."""
    split = split_at_random(work.first_copies(), work.problem.exempt, rng)
    return _Fitting(work, split, settings, share).choose(scorer_inputs, margin, rng)


def choose_eps_first(
    work: Work,
    scorer_inputs: ScorerInputs,
    threat: ThreatModel,
    settings: CalibrateSettings,
    share: float,
    rng: np.random.Generator,
) -> Choice | None:
    """Choose eps for --only-eps from the fitting rows' estimated margins, before any full attack.

    Returns None if the estimates lead to no eps because the model's gradients mislead.
    """
    needed = brittle_rows_needed(settings.recall, settings.confidence)
    problem = work.problem
    split = split_at_random(work.first_copies(), problem.exempt, rng, held_out_for(share, needed))
    fitting = _Fitting(work, split, settings, share)
    try:
        margin = fitting.estimated_margins(threat)
        choice = fitting.choose(scorer_inputs, margin, rng)
        check_fitting_rows(margin[fitting.requests], split, choice.settings.eps, share, needed)
    except GuardError:
        few = np.sort(work.subsample(split.fit, _ROWS_CHECKED[problem.classifier.is_large]))
        if measure_by_attack(work, threat, settings.effort, settings.seed, index=few).masked:
            return None
        raise
    return choice


class _Fitting:
    """The choice of eps on the fitting rows. `margin` covers all rows, but only theirs count."""

    def __init__(self, work: Work, split: Split, settings: CalibrateSettings, share: float) -> None:
        self._work, self._split, self._settings, self._share = work, split, settings, share
        others = np.setdiff1d(np.arange(len(work.problem)), split.held_out)
        self.requests = work.first_copies()[others]  # Each by its first copy.

    def estimated_margins(self, threat: ThreatModel) -> Array:
        """The fitting rows' margins, by a short PGD near the eps that they lead to.

        The other rows get `inf`.
        """
        work, fit, effort = self._work, self._split.fit, self._settings.effort
        by_logits = logit_margin(work.problem.decision_scores[fit])
        margin = np.full(len(work.problem), np.inf, np.float32)
        rough = first_order_margins(work, threat, fit)
        eps = float(np.quantile(rough, _BRITTLE_OF_FLAGGED * self._share)) if len(rough) else 0
        for _ in range(_MOST_ROUNDS):
            if eps > 0:
                margin[fit] = estimate_margins(work, threat, eps, effort, fit)
            tried, eps = eps, self.with_eps(by_logits, margin).eps
            if _NEAR_ENOUGH[0] * tried <= eps <= _NEAR_ENOUGH[1] * tried:
                break
        return margin

    def with_eps(self, fit_scores: Array, margin: Array) -> CalibrateSettings:
        """The settings with the eps at which a scorer with `fit_scores` would flag the share."""
        settings, problem, requests = self._settings, self._work.problem, self.requests
        score = np.full(len(problem), EXEMPT)
        score[self._split.fit] = fit_scores
        promise = (int(self._split.unseen.sum()), settings.recall, settings.confidence)
        eps = eps_for_share(score[requests], margin[requests], self._share, *promise)
        return replace(settings, eps=Unit.for_data(problem.dataset, settings.norm).rounded(eps))

    def choose(
        self, scorer_inputs: ScorerInputs, margin: Array, rng: np.random.Generator
    ) -> Choice:
        """Choose eps by the logit margin, fit the scorers at it, and choose again by them."""
        work, fit, problem = self._work, self._split.fit, self._work.problem
        settings = self.with_eps(logit_margin(problem.decision_scores[fit]), margin)
        learns = can_learn(settings.scorer, len(fit), problem.has_gradients)
        # A gradient scorer moves eps far, and is tuned to it.
        for _ in range(2 if settings.scorer in ("gradient", "cascade") else 1):
            if scorer_inputs.gradients is not None:
                scorer_inputs = replace(
                    scorer_inputs, gradients=replace(scorer_inputs.gradients, eps=settings.eps)
                )
            training_rows = fit if learns else fit[:0]
            candidates = fit_candidates(work, scorer_inputs, margin, training_rows, settings, rng)
            served = candidates.served
            scores = served.validated
            if scores is None or not learns:
                scores = ScorerRunner(problem, work.progress).scores(
                    served.graphs, served.exposed, fit
                )
            settings = self.with_eps(scores, margin)
        return Choice(settings, self._split, candidates)
