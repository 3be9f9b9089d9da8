from dataclasses import replace

import numpy as np
import pytest

import calibration
from calibration.inputs.problem import load_problem
from calibration.margins.threats.threat_model import ThreatModel
from calibration.report.adaptive_attack import Attacker
from calibration.scorers.candidate import Candidate
from guard.bundle.folder import read_bundle
from guard.detection.scorers import ScorerGraphs
from guard.predictor import Predictor
from support.graphs import ORDERS, exact_margin, linear_model, random_linear, random_rows, save

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("norm", ORDERS)
def test_on_a_linear_model_exactly_the_rows_that_can_get_through_do(tmp_path, norm):
    """With two classes the score is the distance, and eps carries a row eps - margin past it."""
    (weight, bias), x = random_linear(2), random_rows(300)
    model, margin = save(linear_model(weight, bias), tmp_path), exact_margin(weight, bias, x, norm)
    eps = float(np.median(margin))
    calibration.calibrate(model, x, eps=eps, norm=norm, scorer="logit", out=tmp_path / "b")
    bundle = read_bundle(tmp_path / "b")
    lax = Predictor(replace(bundle, manifest=replace(bundle.manifest, threshold=0.6 * eps)))

    problem = load_problem(model, x)
    found = Attacker(problem, Candidate("logit", ScorerGraphs()), lax, ThreatModel(norm)).attack(
        np.arange(300)
    )
    for count, reach in ((found.flipped_rows, eps), (found.evaded_rows, 0.4 * eps)):
        assert np.sum(margin < 0.97 * reach) <= count <= np.sum(margin < reach)
