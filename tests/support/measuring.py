"""Margins in one call, and the shared models' rows."""

import numpy as np

from calibration.config import CalibrateSettings
from calibration.inputs.problem import load_problem
from calibration.margins.bounds.sampling import Sampling
from calibration.margins.threats.threat_model import ThreatModel
from calibration.running.measure import measure_by_attack, measure_by_clever, measure_margins
from calibration.running.work import working
from calibration.scorers.inputs import gather_scorer_inputs
from calibration.scorers.logit import logit_gaps
from calibration.scorers.runner import Exposed, ScorerRunner
from guard.detection.scorers import ScorerGraphs, gap_count
from support.outside import shared


def attack(model, data, norm="linf", effort="standard", seed=0, **options):
    """The columns of a margin file, and "check", the gradient check."""
    with working(load_problem(model, data, **options)) as work:
        threat = ThreatModel.of(norm, work.problem.preprocessing)
        found = measure_by_attack(work, threat, effort, seed, keep_examples=True)
        return {**found.columns, "example": found.examples[:], "check": found.gradient_check}


def margins(model, data, effort="standard", **options):
    """As `guard margins` measures them in Linf: exactly, for trees."""
    with working(load_problem(model, data, **options)) as work:
        threat = ThreatModel.of("linf", work.problem.preprocessing)
        found = measure_margins(work, threat, effort, keep_examples=True)
        return {**found.columns, "example": found.examples[:]}


def clever(model, data, norm="linf", radius=None, batches=5, samples=8, target=None, **options):
    sampling = Sampling(radius, batches, samples, seed=0, target=target)
    with working(load_problem(model, data, **options)) as work:
        threat = ThreatModel.of(norm, work.problem.preprocessing)
        return measure_by_clever(work, np.arange(len(work.problem)), threat, sampling).columns


def images(name, rows=slice(None)):
    return np.load(shared(f"data/{name}_test.npz"))["x"][rows]


def gradient_scores(problem, eps, norm="linf", probe=None, reuses=True):
    """The least costly margin among all of each row's nearest rivals, with no link."""
    settings = CalibrateSettings(eps, norm, "standard", scorer="gradient")
    gradients, spec = gather_scorer_inputs(problem, settings).gradients, problem.model.spec
    free = logit_gaps(
        spec.decision, spec.classes, min(3, gap_count(spec.decision, spec.classes)), 1
    )
    graphs = ScorerGraphs(free, gradients.write(probe, None, reuses), None, 1e30)
    exposed = Exposed(None, gradients.activations if reuses else ())
    return ScorerRunner(problem).scores(graphs, exposed, np.arange(len(problem)))
