from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx.helper import make_node
from scipy.stats import kendalltau, kstest, weibull_max

from calibration.inputs.problem import load_problem
from calibration.margins.bounds import clever as module
from calibration.margins.bounds.sampling import Sampling
from calibration.margins.bounds.weibull import fit_reverse_weibull
from calibration.margins.threats.norms import NORMS
from calibration.margins.threats.threat_model import ThreatModel
from support.graphs import (
    DUAL_ORDERS,
    exact_margin,
    linear_model,
    make_model,
    random_linear,
    random_rows,
    relu_model,
    save,
)
from support.measuring import clever
from support.outside import RESNET, shared


def watch(classifier, monkeypatch):
    """The points whose gradients are taken, as they reach the engine."""
    seen, real = [], classifier.engine.gradient

    def gradient(points, *rest):
        seen.append(points[:, :12].numpy().copy())
        return real(points, *rest)

    monkeypatch.setattr(classifier.engine, "gradient", gradient)
    return seen


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("classes", [2, 3, 8, 40])
def test_linear_models_get_the_closed_form(tmp_path, norm, classes):
    weight, bias = random_linear(classes)
    x = random_rows(20)
    found = clever(save(linear_model(weight, bias), tmp_path), x, norm)
    np.testing.assert_allclose(found["margin"], exact_margin(weight, bias, x, norm), atol=1e-5)
    assert not found["capped"].any()


@pytest.mark.parametrize("norm", NORMS)
def test_the_targeted_score_is_the_distance_to_that_class(tmp_path, norm):
    (weight, bias), x = random_linear(4), random_rows(30)
    found = clever(save(linear_model(weight, bias), tmp_path), x, norm, target=2)
    logits, others = x @ weight + bias, found["prediction"] != 2
    slopes = np.linalg.norm(weight.T[logits.argmax(1)] - weight.T[2], DUAL_ORDERS[norm], axis=1)
    exact = (logits.max(1) - logits[:, 2])[others] / slopes[others]
    np.testing.assert_allclose(found["margin"][others], exact, atol=1e-5)
    assert np.isnan(found["margin"]).tolist() == (~others).tolist() != [False] * 30


@pytest.mark.parametrize(("radius", "margin", "capped"), [(0.5, 0.5, True), (5, 2, False)])
def test_the_radius_caps_the_score(tmp_path, radius, margin, capped):
    found = clever(save(linear_model([[1.0]], [0.0]), tmp_path), np.float32([[2]]), radius=radius)
    assert (found["margin"][0], found["capped"][0]) == (margin, capped)


@pytest.mark.parametrize("radius", [None, 1])
def test_no_gradient_gives_no_score(tmp_path, radius):
    model = save(linear_model([[0.0]], [1.0]), tmp_path)
    assert np.isnan(clever(model, np.float32([[2]]), radius=radius)["margin"][0])


def test_every_sample_is_a_fresh_point(tmp_path, monkeypatch):
    classifier = load_problem(save(relu_model(), tmp_path), random_rows(1)).classifier
    seen = watch(classifier, monkeypatch)
    module.clever(classifier, random_rows(1)[0], ThreatModel("l2"), Sampling(1.0, 50, 64, seed=0))
    assert len(np.unique(np.concatenate(seen), axis=0)) == 3200


def test_a_large_model_is_sampled_in_chunks_that_do_not_change_the_score(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    nodes = [
        make_node("Conv", ["x", "kernel"], ["z"], strides=[32, 32]),
        make_node("Relu", ["z"], ["h"]),
        make_node("Flatten", ["h"], ["flat"]),
        make_node("MatMul", ["flat", "w"], ["y"]),
    ]
    weights = {"kernel": rng.normal(size=(4, 3, 32, 32)), "w": rng.normal(size=(196, 1000))}
    model = save(make_model(nodes, ["N", 3, 224, 224], ["N", 1000], **weights), tmp_path)
    problem = load_problem(model, rng.integers(256, size=(1, 224, 224, 3), dtype=np.uint8))
    classifier, (x,) = problem.classifier, problem.rows(slice(1))
    seen = watch(classifier, monkeypatch)
    scores = []
    for size in (classifier.rows_per_pass, 3):
        seen.clear()
        sized = replace(classifier, rows_per_pass=size)
        scores.append(module.clever(sized, x, ThreatModel("l2"), Sampling(20.0, 5, 16, seed=0)))
        assert max(map(len, seen)) == size < 16
        assert sum(map(len, seen)) < 1000  # Not one gradient for each class.
    assert not scores[0].capped
    assert scores[0].margin == pytest.approx(scores[1].margin, rel=1e-5)


@pytest.mark.slow
def test_dropping_far_rivals_changes_no_score(monkeypatch):
    x = np.load(shared("truth/resnet_2b_peers.npz"))["x"][64:80]
    settings = {"radius": 8 / 255, "batches": 10, "samples": 64, **RESNET}
    dropping = clever(shared("models/resnet_2b.onnx"), x, **settings)["margin"]
    monkeypatch.setattr(module, "SAMPLES_TO_DROP", np.inf)
    assert np.array_equal(
        dropping, clever(shared("models/resnet_2b.onnx"), x, **settings)["margin"]
    )


@given(st.lists(st.floats(0, 1e6, width=32), min_size=1, max_size=60))
def test_the_endpoint_is_never_below_an_observation(maxima):
    fit = fit_reverse_weibull(np.float32(maxima))
    assert max(maxima) <= fit.endpoint < np.inf
    assert 0 <= fit.p_value <= 1


@pytest.mark.parametrize("shape", [2.5, 4])
def test_the_fit_equals_scipys(shape):
    maxima = weibull_max.rvs(shape, loc=10, scale=2, size=2000, random_state=0)
    fit = fit_reverse_weibull(maxima)
    assert fit.endpoint == pytest.approx(weibull_max.fit(maxima, shape, loc=10.1)[1], abs=0.03)
    theirs = weibull_max(*weibull_max.fit(maxima, shape, floc=fit.endpoint))
    assert fit.p_value == pytest.approx(kstest(maxima, theirs.cdf).pvalue, abs=0.01)


def test_maxima_in_two_clusters_fit_poorly():
    maxima = np.r_[np.linspace(1, 1.1, 25), np.linspace(2, 2.1, 25)]
    assert fit_reverse_weibull(maxima).p_value < 0.01


@pytest.mark.parametrize(("norm", "radius"), [("linf", 8 / 255), ("l2", 1.0)])
@pytest.mark.slow
def test_agrees_with_arts_scores(norm, radius):
    peers, model = np.load(shared("truth/resnet_2b_peers.npz")), shared("models/resnet_2b.onnx")
    ours = clever(model, peers["x"][:32], norm, radius, 50, 64, **RESNET)["margin"]
    theirs = peers[f"{norm}_clever"][:32]
    tau, ratio = kendalltau(ours, theirs).statistic, np.median(ours / theirs)
    print(f"CLEVER, {norm}: tau {tau:.3f} with ART's scores; median ratio {ratio:.3f}")
    assert tau >= 0.93
    assert ratio == pytest.approx(1, abs=0.1)


def test_a_fit_that_ends_at_the_limit_of_its_search_is_poor():
    """Gumbel maxima have no endpoint, so the likelihood rises for as long as one is moved out."""
    at_the_limit = 0
    for seed in range(30):
        maxima = np.random.default_rng(seed).gumbel(10, 1, 50)
        fit = fit_reverse_weibull(maxima)
        if fit.endpoint == pytest.approx(maxima.max() + np.ptp(maxima)):
            at_the_limit += 1
            assert fit.p_value == 0
    assert at_the_limit >= 20


@pytest.mark.slow
def test_each_such_fit_of_a_real_model_is_marked(monkeypatch):
    limited = []

    def watched(maxima):
        fit = fit_reverse_weibull(maxima)
        if fit.endpoint == pytest.approx(maxima.max() + np.ptp(maxima)):
            limited.append(fit.p_value)
        return fit

    monkeypatch.setattr(module, "fit_reverse_weibull", watched)
    x = np.load(shared("truth/resnet_2b_peers.npz"))["x"][:24]
    found = clever(shared("models/resnet_2b.onnx"), x, batches=20, samples=8, **RESNET)
    assert set(limited) == {0}
    assert np.sum(found["fit_p_value"] == 0) >= 5
