"""From --flag-share to an eps, with the split and the scorers that go with it."""

from dataclasses import replace

import numpy as np

from calibration.config import CalibrateSettings
from calibration.report.units import Unit
from calibration.running.work import Work
from calibration.scorers.candidate import Candidates
from calibration.scorers.inputs import ScorerInputs
from calibration.scorers.observer import Observer
from calibration.stats.share import check_held_out, eps_for_share, split_at_random
from calibration.stats.split import Split, can_learn
from calibration.stats.threshold import brittle_rows_needed
from calibration.workflows.fit import fit_candidates
from guard.bundle.decision import EXEMPT
from guard.detection.verdicts import logit_margin
from guard.tensors import Array


def choose_eps(
    work: Work,
    scorer_inputs: ScorerInputs,
    margin: Array,
    settings: CalibrateSettings,
    share: float,
    rng: np.random.Generator,
) -> tuple[CalibrateSettings, Split, Candidates]:
    """Choose eps for a flagged share: first by the logit margin, then by the fitted scorers."""
    problem = work.problem
    first_copy = work.first_copies()
    split = split_at_random(first_copy, problem.exempt, rng)
    requests = first_copy[np.setdiff1d(np.arange(len(problem)), split.held_out)]
    unit = Unit.for_data(problem.dataset, settings.norm)

    def with_eps(fit_scores: Array) -> CalibrateSettings:
        score = np.full(len(problem), EXEMPT)
        score[split.fit] = fit_scores
        promise = (int(split.unseen.sum()), settings.recall, settings.confidence)
        eps = eps_for_share(score[requests], margin[requests], share, *promise)
        return replace(settings, eps=unit.rounded(eps))

    learns = can_learn(settings.scorer, len(split.fit), problem.has_gradients)
    settings = with_eps(logit_margin(problem.decision_scores[split.fit]))
    # A gradient scorer moves eps far, and is tuned to it.
    for _ in range(2 if settings.scorer in ("gradient", "cascade") else 1):
        if scorer_inputs.gradients is not None:
            scorer_inputs = replace(
                scorer_inputs, gradients=replace(scorer_inputs.gradients, eps=settings.eps)
            )
        lessons = split.fit if learns else split.fit[:0]
        candidates = fit_candidates(work, scorer_inputs, margin, lessons, settings, rng)
        served = candidates.served
        scores = served.validated
        if scores is None or not learns:
            scores = Observer(problem, work.progress).scores(
                served.graphs, served.exposed, split.fit
            )
        settings = with_eps(scores)
    needed = brittle_rows_needed(settings.recall, settings.confidence)
    check_held_out(margin, split, settings.eps, share, needed)
    return settings, split, candidates
