"""Margins in one call, and the shared models' rows."""

import numpy as np

from calibration.inputs.problem import load_problem
from calibration.margins.bounds.clever import Sampling
from calibration.margins.threats.threat_model import ThreatModel
from calibration.running.measure import measure_by_attack, measure_by_clever, measure_margins
from calibration.running.work import working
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
