"""Making the scorers, from the rows that are set aside for it."""

import numpy as np

from calibration.config import CalibrateSettings
from calibration.margins.slopes import RIVALS
from calibration.margins.threats.threat_model import ThreatModel
from calibration.running.local import one_torch_thread
from calibration.running.tasks import Slopes
from calibration.running.work import Work
from calibration.scorers.candidates import Candidates, Learner, unlearned_candidates
from calibration.scorers.inputs import ScorerInputs
from calibration.scorers.observer import Observer
from calibration.scorers.pseudo import Lessons
from guard.tensors import Array


def fit_candidates(
    work: Work,
    scorer_inputs: ScorerInputs,
    threat: ThreatModel,
    margin: Array,
    fit: Array,
    settings: CalibrateSettings,
    rng: np.random.Generator,
) -> Candidates:
    """Fit the candidate scorers on the rows at `fit`. `margin` covers all rows."""
    logits = work.problem.decision_scores
    if not len(fit):
        return unlearned_candidates(logits, margin, scorer_inputs, settings)
    observer = Observer(work.problem, scorer_inputs.model, work.progress)
    features = logits[fit, :0] if scorer_inputs.features is None else observer.features(fit)
    # On a large model, each rival's slope would cost a sixth of what settling the row did.
    is_frugal = settings.only_eps and work.problem.classifier.is_large
    slopes = work.run(Slopes(threat, 1 if is_frugal else RIVALS), fit)
    lessons = Lessons(logits[fit], features, slopes, margin[fit])
    with one_torch_thread():  # The head is too small to gain from more.
        learner = Learner(lessons, fit, observer, settings, rng, work.progress)
        return learner.candidates(scorer_inputs.gradients)
