"""Making every scorer that the rows and the model allow, and choosing the one to serve."""

import numpy as np

from calibration.config import CalibrateSettings
from calibration.running.local import one_torch_thread
from calibration.running.work import Work
from calibration.scorers.candidate import Candidate, Candidates, FreeScore
from calibration.scorers.costly import learn_costly_scores, unlearned_gradient
from calibration.scorers.geometry import Geometry
from calibration.scorers.inputs import ScorerInputs
from calibration.scorers.logit import fit_logit, logit_gaps, typical_ratio
from calibration.scorers.runner import ScorerRunner
from calibration.scorers.validation import Validation
from guard.detection.scorers import ScorerGraphs
from guard.tensors import Array


def fit_candidates(
    work: Work,
    scorer_inputs: ScorerInputs,
    margin: Array,
    fit: Array,
    settings: CalibrateSettings,
    rng: np.random.Generator,
) -> Candidates:
    """Fit the candidate scorers on the rows at `fit`, and on no others. `margin` covers all rows.

    Without such rows no ranking is learned, and the logit margin gets its scale from all of them.
    """
    problem, geometry, gradients = work.problem, scorer_inputs.geometry, scorer_inputs.gradients

    def candidates(made: list[Candidate], best: FreeScore, logits_only: FreeScore) -> Candidates:
        by_name = {candidate.name: candidate for candidate in made}
        return Candidates(
            by_name, by_name.get(settings.scorer, best.candidate), logits_only.candidate
        )

    if not len(fit):
        logit = _logit_score(geometry, problem.decision_scores, margin, np.empty((0, 1)))
        made = [logit.candidate]
        made += [] if gradients is None else [unlearned_gradient(logit, gradients)]
        return candidates(made, logit, logit)

    # Only learning needs torch, so a proven flag never loads it.
    from calibration.scorers.free import learn_free_scores
    from calibration.scorers.training_set import build_training_set

    scorer_runner = ScorerRunner(problem, work.progress)
    validation = Validation(margin[fit], settings.eps, settings.recall, rng)
    with one_torch_thread():  # The head is too small to gain from more.
        training_set = build_training_set(
            work, scorer_runner, scorer_inputs, fit, margin[fit], settings, rng
        )
        rows = training_set.rows.take(slice(len(fit)))
        logit = _logit_score(
            training_set.geometry, rows.scores.numpy(), margin[fit], rows.gaps.numpy()
        )
        free = learn_free_scores(
            training_set, logit, scorer_inputs, scorer_runner, validation, settings, work.progress
        )
    made = [logit.candidate, free.pseudo.candidate]
    if gradients is not None:
        made += learn_costly_scores(free.best, gradients, fit, scorer_runner, validation, settings)
    return candidates(made, free.best, free.logits_only)


def _logit_score(geometry: Geometry, scores: Array, margin: Array, gaps: Array) -> FreeScore:
    """The logit margin as a free scorer, scaled to fit rows with these `scores` and `margin`.

    `scores` are decision scores, and `gaps` [N, rivals] are the fitting rows'.
    """
    ratio = typical_ratio(scores, margin)
    graphs = ScorerGraphs(fit_logit(scores, margin))
    by_rival = logit_gaps(geometry.rule, len(geometry.basis), geometry.rivals, ratio)
    return FreeScore(
        Candidate("logit", graphs, validated=ratio * gaps[:, 0]), by_rival, ratio * gaps
    )
