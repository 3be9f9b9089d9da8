import json
import re
import shutil
from collections import Counter

import numpy as np
import pytest
from onnx.helper import make_node, make_tensor_value_info
from skl2onnx import to_onnx
from sklearn.tree import DecisionTreeClassifier

import calibration
from calibration.running import tasks
from calibration.scorers.training_set import build_training_set
from guard import Guard, GuardError
from support.bundles import NO_CHECKS, PLAIN
from support.graphs import exact_margin, linear_model, make_model, random_rows, run_onnx, save
from support.measuring import attack
from support.outside import shared
from support.traffic import Traffic, too_often

pytestmark = pytest.mark.slow


@pytest.fixture
def attacked(monkeypatch):
    """The sizes of the batches that reach the attack."""
    sizes, real = [], tasks.Attack.__call__

    def counting(task, classifier, x):
        sizes.append(len(x))
        return real(task, classifier, x)

    monkeypatch.setattr(tasks.Attack, "__call__", counting)
    return sizes


@pytest.mark.parametrize("popular_share", [0, 0.2])
def test_whole_calibrations_miss_the_promise_no_more_often_than_allowed(
    linear, tmp_path, popular_share
):
    """The logit margin is loose on this model, so only the bound keeps the promise.

    A plain quantile misses in about half of these. tests/calibration/stats has many more.
    """
    x, rng, misses = random_rows(50_000, seed=7), np.random.default_rng(0), Counter()
    brittle = exact_margin(linear.weight, linear.bias, x) <= linear.eps
    model = save(linear_model(linear.weight, linear.bias), tmp_path)
    quick = {"effort": "fast", "report_examples": 0, **PLAIN}
    for _ in range(20):
        traffic = Traffic(brittle, popular_share, rng)
        result = calibration.calibrate(model, x[traffic.sample(900)], eps=linear.eps, **quick)
        result.save(tmp_path / "b")
        misses.update(traffic.misses(Guard.load(tmp_path / "b").predict(x).brittle, 0.95))
    assert not too_often(misses["by request"], 20), misses
    assert not too_often(misses["by input"], 20), misses


@pytest.mark.parametrize("scorer", ["logit", "pseudo"])
def test_a_popular_brittle_input_that_scores_high_is_flagged(linear, tmp_path, scorer):
    x = random_rows(1500)
    brittle = x[exact_margin(linear.weight, linear.bias, x) <= 0.99 * linear.eps]
    popular = brittle[[np.diff(np.sort(linear.logits(brittle)))[:, -1].argmax()]]
    rows = np.concatenate([x, popular.repeat(300, 0)])
    result = calibration.calibrate(
        linear.model, rows, eps=linear.eps, scorer=scorer, out=tmp_path / "b", **NO_CHECKS
    )
    assert Guard.load(tmp_path / "b").predict(popular).brittle.all()
    report = result.report
    assert report.repeated_rows == 300
    assert report.guarantee.brittle_rows >= report.by_distinct_input.brittle_rows + 100
    assert len({example.margin for example in report.examples}) == 6
    assert "holds both ways" in " ".join(str(result).split())


def test_the_report_foretells_unseen_rows(linear):
    x = random_rows(50_000, seed=7)
    brittle = exact_margin(linear.weight, linear.bias, x) <= linear.eps
    verdicts = Guard.load(linear.bundle).predict(x)
    report = json.loads((linear.bundle / "report.json").read_text())

    assert report["scorer"] == "pseudo"
    assert verdicts.brittle[brittle].mean() == pytest.approx(report["recall"], abs=0.04)
    assert verdicts.brittle[~brittle].mean() <= 0.03
    assert verdicts.brittle.mean() == pytest.approx(report["flagged_ratio"], abs=0.03)
    assert brittle.mean() == pytest.approx(report["brittle_ratio"], abs=0.03)
    assert verdicts.risk.mean() == pytest.approx(brittle.mean(), abs=0.01)
    assert report["clever"]["median_ratio"] == pytest.approx(1, abs=1e-3)


def test_the_threshold_comes_from_served_scores_of_rows_that_fitted_nothing(
    linear, tmp_path, monkeypatch
):
    seen = set()

    def spy(*arguments):
        training_set = build_training_set(*arguments)
        seen.update(map(bytes, training_set.rows.scores.numpy().round(3)))
        return training_set

    monkeypatch.setattr("calibration.scorers.training_set.build_training_set", spy)
    result = calibration.calibrate(linear.model, linear.data, eps=linear.eps, out=tmp_path / "b")

    held_out = np.load(tmp_path / "b/held_out.npz")
    logits = linear.logits(np.load(linear.data)["x"]).round(3)
    is_seen = np.array([bytes(each) in seen for each in logits])
    assert is_seen.sum() > 300
    assert not is_seen[held_out["row"]].any()
    served = Guard.load(tmp_path / "b").predict(np.load(linear.data)["x"][held_out["row"]]).margin
    np.testing.assert_allclose(held_out["score"], served, rtol=1e-5)
    assert (
        np.abs(served[held_out["margin"] <= linear.eps] / result.report.threshold - 1).min() < 2e-4
    )


def test_the_same_seed_gives_the_same_bundle_whatever_the_labels(linear, tmp_path):
    calibration.calibrate(linear.model, np.load(linear.data)["x"], eps=linear.eps).save(
        tmp_path / "b"
    )
    for name in ("manifest.json", "model.onnx", "scorer.onnx"):
        assert (tmp_path / "b" / name).read_bytes() == (linear.bundle / name).read_bytes()


def test_too_few_brittle_rows_says_how_many_and_keeps_the_margins(linear, tmp_path, attacked):
    settings = {"eps": linear.eps, "out": tmp_path / "b"}
    with pytest.raises(GuardError, match=r"only \d+ of 120 rows are brittle") as refusal:
        calibration.calibrate(linear.model, linear.data, limit=120, **settings)
    kept = tmp_path / "b.kept-margins.npz"
    assert str(kept) in str(refusal.value)
    assert list(tmp_path.iterdir()) == [kept]
    exact = exact_margin(linear.weight, linear.bias, np.load(linear.data)["x"][:120])
    np.testing.assert_allclose(np.load(kept)["margin"], exact, atol=1e-3)

    rows = int(re.search(r"give about (\d+) rows", str(refusal.value))[1])
    assert 59 <= rows * np.mean(exact <= linear.eps) <= 90
    calibration.calibrate(linear.model, linear.data, limit=rows, **settings)
    assert sum(attacked) == rows
    assert sorted(tmp_path.iterdir()) == [tmp_path / "b", tmp_path / "b.report.html"]


def test_the_eps_that_a_refusal_suggests_works(linear):
    with pytest.raises(GuardError, match="raise --eps") as refusal:
        calibration.calibrate(linear.model, linear.data, eps=1e-9, limit=200)
    eps = float(re.search(r"raise --eps to ([\d.]+)", str(refusal.value))[1])
    report = calibration.calibrate(linear.model, linear.data, eps=eps, limit=200).report
    assert 59 <= report.guarantee.brittle_rows <= 62


@pytest.mark.parametrize(
    ("change", "rows_attacked"),
    [
        ({}, 0),
        ({"seed": 5}, 0),
        ({"norm": "l2"}, 300),
        ({"std": 0.5}, 300),
        ({"effort": "fast"}, 300),
    ],
)
def test_margins_are_reused_only_where_they_still_hold(
    linear, tmp_path, attacked, change, rows_attacked
):
    out = shutil.copytree(linear.bundle, tmp_path / "b")
    calibration.calibrate(linear.model, linear.data, eps=0.2, limit=300, out=out, **PLAIN, **change)
    assert sum(attacked) == rows_attacked


@pytest.mark.parametrize("change", [{"eps": 0.1}, {"recall": 0.9}, {"scorer": "logit"}])
def test_another_promise_measures_nothing_again(linear, tmp_path, monkeypatch, change):
    out = shutil.copytree(linear.bundle, tmp_path / "b")
    for task in (tasks.Attack, tasks.Search, tasks.Clever):
        monkeypatch.setattr(task, "__call__", lambda *_: pytest.fail("it measured again"))
    calibration.calibrate(linear.model, linear.data, out=out, **{"eps": linear.eps} | change)
    assert (out / "manifest.json").read_bytes() != (linear.bundle / "manifest.json").read_bytes()
    assert (out / "margins.npz").read_bytes() == (linear.bundle / "margins.npz").read_bytes()


def test_margins_of_other_weights_are_not_reused(linear, tmp_path, attacked):
    out = shutil.copytree(linear.bundle, tmp_path / "b")
    model = save(linear_model(linear.weight, linear.bias + 0.01, batch=1), tmp_path)
    calibration.calibrate(model, linear.data, eps=0.2, limit=300, out=out, **PLAIN)
    assert sum(attacked) == 300


def test_a_softmax_model_keeps_its_output(linear, tmp_path):
    model, x = linear_model(linear.weight, linear.bias, "Softmax"), random_rows(300)
    calibration.calibrate(save(model, tmp_path), x, eps=0.1, out=tmp_path / "b")
    verdicts = Guard.load(tmp_path / "b").predict(x)
    assert list(verdicts.outputs) == ["y"]
    np.testing.assert_allclose(verdicts.outputs["y"], run_onnx(model, x), atol=1e-6)
    top = np.sort(x @ linear.weight + linear.bias)
    np.testing.assert_allclose(verdicts.logit_margin, top[:, -1] - top[:, -2], atol=1e-4)


def two_heads():
    nodes = [make_node("MatMul", ["x", "v"], ["y"]), make_node("MatMul", ["x", "w"], ["z"])]
    model = make_model(nodes, ["N", 2], ["N", 2], v=[[1.0, 0], [0, 0]], w=[[0.0, 0], [1, 0]])
    model.graph.output.append(make_tensor_value_info("z", 1, ["N", 2]))
    return model, {"output": "y"}, {"output": "z"}, lambda x: np.abs(x[:, 1])


def held_offset():
    nodes = [make_node("MatMul", ["x", "w"], ["h"]), make_node("Add", ["h", "t"], ["y"])]
    model = make_model(nodes, ["N", 2], ["N", 1], w=[[1.0], [0]])
    model.graph.input.append(make_tensor_value_info("t", 1, ["N", 1]))
    return model, {"hold": {"t": 0}}, {"hold": {"t": 1}}, lambda x: np.abs(x[:, 0] + 1)


def either_input():
    nodes = [make_node("Add", ["x", "t"], ["h"]), make_node("Add", ["h", "t"], ["s"])]
    nodes += [make_node("Sub", ["s", "one"], ["d"]), make_node("MatMul", ["d", "w"], ["y"])]
    model = make_model(nodes, ["N", 2], ["N", 1], w=[[1.0], [0]], one=1.0)
    model.graph.input.append(make_tensor_value_info("t", 1, ["N", 2]))
    return (
        model,
        {"input": "x", "hold": {"t": 0}},
        {"input": "t", "hold": {"x": 0}},
        lambda x: np.abs(x[:, 0] - 0.5),
    )


@pytest.mark.parametrize("case", [two_heads, held_offset, either_input])
def test_margins_of_another_part_of_the_same_file_are_not_reused(case, tmp_path):
    model, first, second, exact = case()
    path, x = save(model, tmp_path), random_rows(350, 2)
    for choice in (first, second):
        calibration.calibrate(path, x, eps=0.6, scorer="logit", out=tmp_path / "b", **choice)
    np.testing.assert_allclose(np.load(tmp_path / "b/margins.npz")["margin"], exact(x), atol=1e-3)
    clever = np.load(tmp_path / "b/clever.npz")
    np.testing.assert_allclose(clever["margin"], exact(x[clever["row"]]), atol=1e-3)


def sum_over_a_half(kind):
    """`x0 + x1 > 0.5`, as a plane, as a network that is flat far from it, and as a tree."""
    if kind == "tree":
        grid = np.random.default_rng(0).uniform((0, -1), (1, 4), (4000, 2)).astype(np.float32)
        tree = DecisionTreeClassifier(random_state=0).fit(grid, grid.sum(1) > 0.5)
        return to_onnx(tree, grid[:1], options={"zipmap": False})
    nodes = [make_node("Gemm", ["x", "w", "b"], ["z"]), make_node("Clip", ["z", "lo", "hi"], ["y"])]
    reach = 1.0 if kind == "flat" else 100.0
    return make_model(nodes, ["N", 2], ["N", 1], w=[[1.0], [1]], b=[-0.5], lo=-reach, hi=reach)


@pytest.mark.parametrize("kind", ["plane", "flat", "tree"])
@pytest.mark.parametrize("stuck", [10, 120])
def test_rows_that_the_threat_model_cannot_flip_are_not_brittle(tmp_path, kind, stuck):
    x = np.random.default_rng(0).uniform((0, -0.2), (1, 0.2), (390, 2)).astype(np.float32)
    x[:stuck, 1] = 3
    threat = {"freeze": [1], "feature_bounds": {0: (0, 1)}}
    model = save(sum_over_a_half(kind), tmp_path)
    result = calibration.calibrate(model, x, eps=0.2, out=tmp_path / "b", **threat)
    report = result.report
    assert (report.unbroken_rows, report.not_found_rows) == (stuck, 0)
    assert report.flat_rows == (stuck if kind == "flat" else 0)
    assert np.isinf(np.load(tmp_path / "b/margins.npz")["margin"][:stuck]).all()
    assert report.brittle_ratio == pytest.approx(np.mean(np.abs(x.sum(1) - 0.5) <= 0.2), abs=0.04)
    assert f"class of {stuck} rows at any distance" in " ".join(str(result).split())
    if kind != "tree":  # Its votes are unanimous, so no score tells its rows apart.
        assert report.false_positive_rate < 0.05


@pytest.mark.parametrize("scorer", ["pseudo", "gradient", "cascade"])
def test_every_scorer_learns_beside_rows_that_cannot_flip(tmp_path, scorer):
    x = np.random.default_rng(0).uniform((0, -0.2), (1, 0.2), (700, 2)).astype(np.float32)
    x[:200, 1] = 3
    model, threat = save(sum_over_a_half("plane"), tmp_path), {0: (0, 1)}
    options = {"freeze": [1], "feature_bounds": threat, "scorer": scorer, "out": tmp_path / "b"}
    report = calibration.calibrate(model, x, eps=0.2, **options).report
    assert report.false_positive_rate < 0.05
    assert np.isfinite([*report.eps_range, report.median_margin]).all()
    assert not Guard.load(tmp_path / "b").predict(x[:200], eps=0.3).brittle.any()


def dead_below_zero():
    nodes = [make_node("Relu", ["x"], ["z"]), make_node("Sub", ["z", "one"], ["y"])]
    return make_model(nodes, ["N", 1], ["N", 1], one=1.0)


def test_rows_without_a_gradient_get_their_margins(tmp_path):
    x = np.linspace(-0.5, 2, 200, dtype=np.float32)[:, None]
    model = save(dead_below_zero(), tmp_path)
    report = calibration.calibrate(model, x, eps=0.5, out=tmp_path / "b").report
    assert (report.flat_rows, report.not_found_rows, report.unbroken_rows) == (40, 0, 0)
    margin = np.load(tmp_path / "b/margins.npz")["margin"]
    np.testing.assert_allclose(margin, np.abs(x[:, 0] - 1), rtol=0.01, atol=1e-4)


def test_rows_that_nothing_could_search_count_as_brittle_up_to_a_limit(tmp_path):
    """The first few have no gradient and no way out, and the data has no row of another class."""
    nodes = [make_node("MatMul", ["x", "w"], ["s"]), make_node("Relu", ["s"], ["z"])]
    nodes.append(make_node("Sub", ["z", "one"], ["y"]))
    model = save(make_model(nodes, ["N", 2], ["N", 1], w=[[1.0], [1]], one=1.0), tmp_path)
    x = np.float32([np.linspace(0.005, 0.995, 200), np.zeros(200)]).T
    x[:4, 1] = -9
    threat = {"freeze": [1], "bounds": (-9, 2)}
    result = calibration.calibrate(model, x, eps=0.5, scorer="logit", **threat)
    assert (result.report.not_found_rows, result.report.guarantee.brittle_rows) == (4, 104)
    assert "counted as brittle" in " ".join(str(result).split())
    x[:11, 1] = -9
    with pytest.raises(GuardError, match="no example for 11 of 200 rows"):
        calibration.calibrate(model, x, eps=0.5, **threat)


def test_a_certified_model_with_flat_rows_keeps_its_promise_at_8_of_255(tmp_path):
    images = np.load(shared("data/cifar10_test.npz"))["x"]
    model, units = (
        shared("eps8/cifar10_small_kw8.onnx"),
        {"mean": (0.485, 0.456, 0.406), "std": 0.225},
    )
    calibration.calibrate(
        model, images[:2000], eps=8 / 255, out=tmp_path / "b", **units, **NO_CHECKS
    )
    truth, guard = np.load(shared("eps8/cifar10_small_kw8_linf.npz")), Guard.load(tmp_path / "b")
    flagged = guard.predict(guard.prepare(images[truth["rows"]])).brittle
    brittle = truth["margin"] <= 8 / 255
    print(f"recall {flagged[brittle].mean():.2%}, false flags {flagged[~brittle].mean():.2%}")
    assert flagged[brittle].mean() >= 0.94
    assert flagged[~brittle].mean() <= 0.30

    flat = np.flatnonzero(truth["flat"])[:24]
    found = attack(model, np.concatenate([images[truth["rows"][flat]], images[:60]]), **units)
    ratio = found["margin"][:24] / truth["margin"][flat]
    print(f"flat rows: {np.median(ratio):.3f} times the reference margins")
    assert np.median(ratio) <= 1.1


def test_accuracy_near_chance_is_on_record_where_it_is_accepted(linear):
    data = (random_rows(300), np.arange(300) % 5)
    result = calibration.calibrate(linear.model, data, eps=0.1, accept="accuracy", **PLAIN)
    assert result.report.accepted == ["accuracy"]
    assert "near chance" in str(result)
