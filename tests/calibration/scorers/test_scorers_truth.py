"""The scorers on real models, judged by an independent attack. benchmarks/scorers.py has more."""

import numpy as np
import pytest

import calibration
from calibration.inputs.problem import load_problem
from calibration.report.quality import quality
from calibration.stats.evaluation import calibration_error, reliability
from guard import Guard
from support.measuring import gradient_scores, images
from support.outside import RESNET, shared

pytestmark = pytest.mark.slow

EPS = 2 / 255


def test_pseudo_and_cascade_on_a_transformer(tmp_path):
    model = shared("models/cifar10_vit_pgd_2_3_16.onnx")
    truth = np.load(shared("truth/cifar10_vit_pgd_2_3_16_linf.npz"))
    options = RESNET | {"std": (0.2023, 0.1994, 0.2010), "eps": EPS, "out": tmp_path / "b"}
    options |= {"adaptive_attack": False, "clever": False}
    found, brittle = {}, truth["margin"] <= EPS
    for scorer in ("auto", "cascade"):
        calibration.calibrate(model, images("cifar10", slice(2500)), scorer=scorer, **options)
        guard = Guard.load(tmp_path / "b")
        verdicts = guard.predict(guard.prepare(images("cifar10", truth["rows"])))
        found[scorer] = quality(verdicts.margin, truth["margin"], EPS)
        assert verdicts.brittle[brittle].mean() >= 0.94
        assert calibration_error(reliability(verdicts.risk, brittle)) <= 0.02

    logit = quality(verdicts.logit_margin, truth["margin"], EPS)
    assert found["auto"].fpr_at_95_recall <= 0.3 * logit.fpr_at_95_recall
    assert found["auto"].kendall_tau >= 0.92
    assert found["cascade"].fpr_at_95_recall <= 0.005


@pytest.mark.parametrize(
    ("name", "eps", "options"),
    [
        ("resnet_4b", EPS, RESNET),
        (
            "cifar10_resnet20_standard",
            0.25 / 255,
            {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)},
        ),
    ],
    ids=["resnet_4b", "resnet20"],
)
def test_the_gradient_scorer(name, eps, options):
    truth = np.load(shared(f"truth/{name}_linf.npz"))
    problem = load_problem(
        shared(f"models/{name}.onnx"), images("cifar10", truth["rows"]), **options
    )
    score = gradient_scores(problem, eps, probe="on the boundary")
    found = quality(score, truth["margin"], eps)
    assert found.fpr_at_95_recall <= 0.005
    assert found.kendall_tau >= 0.93
