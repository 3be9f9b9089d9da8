"""The usual mistakes stop the run before the long work, with the flag that mends them."""

from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
from onnx.helper import make_node

import calibration
from calibration.inputs.problem import load_problem
from calibration.running import tasks
from guard import Guard, GuardError
from support.bundles import PLAIN
from support.graphs import linear_model, make_model, random_linear, random_rows, save
from support.outside import RESNET, shared
from support.tables import applicants, logit, scorecard

pytestmark = pytest.mark.slow

WEIGHT, BIAS = random_linear(3)


@pytest.fixture
def model(tmp_path):
    return save(linear_model(WEIGHT, BIAS), tmp_path)


@pytest.mark.parametrize(
    ("name", "data", "options", "advice"),
    [
        ("resnet_2b", "cifar10", RESNET, None),
        ("resnet_2b", "cifar10", {}, "with --mean 0.4"),
        ("resnet_2b", "cifar10", {"std": 1 / 255}, "with --mean 0.4"),
        ("cifar10_small", "cifar10", RESNET, "with --mean 0 --std 1 "),
    ],
)
def test_a_wrong_normalisation_stops_with_a_better_one(name, data, options, advice):
    files = shared(f"models/{name}.onnx"), shared(f"data/{data}_test.npz")
    with pytest.raises(GuardError, match=advice) if advice else nullcontext():
        assert load_problem(*files, limit=300, **options).warnings == ()


def test_an_accepted_check_goes_on_and_is_recorded(model, guard, tmp_path):
    x = random_rows(700)
    np.savez(tmp_path / "x.npz", x=x, y=(x @ WEIGHT + BIAS).argmin(1))
    command = [
        "calibrate",
        model,
        tmp_path / "x.npz",
        "--eps",
        0.1,
        "--only-eps",
        "-o",
        tmp_path / "b",
    ]
    for accept, cause in (("ties", "--accept accuracy"), ("parity", "give one of accuracy")):
        code, _, error = guard(*command, "--accept", accept)
        assert (code, cause in error) == (2, True)
    assert guard(*command, "--accept", "ties,accuracy")[0] == 0
    assert load_problem(model, tmp_path / "x.npz", accept="accuracy").accepted == ("accuracy",)


def test_a_few_rows_must_be_clearly_wrong(model):
    x = random_rows(40)
    load_problem(model, (x[:5], (x[:5] @ WEIGHT + BIAS).argmin(1)))
    with pytest.raises(GuardError, match="--accept accuracy"):
        load_problem(model, (x, (x @ WEIGHT + BIAS).argmin(1)))


def test_one_class_stops_the_run_only_if_the_scores_say_nothing_of_the_labels(model):
    plain = random_rows(400)
    x = np.float32(plain + 5 * WEIGHT[:, 2])
    assert "same class" in load_problem(model, x).warnings[0]
    assert load_problem(model, (x, np.full(400, 2))).warnings == ()
    logits = plain @ WEIGHT
    rare = np.where(
        logits[:, 0] - logits[:, 2] > np.quantile(logits[:, 0] - logits[:, 2], 0.7), 0, 2
    )
    assert "same class" in load_problem(model, (x, rare)).warnings[0]
    with pytest.raises(GuardError, match="--accept one-class"):
        load_problem(model, (x, np.random.default_rng(0).permutation(rare)))


def test_scores_that_tie_point_to_the_weights_and_small_ones_do_not(tmp_path):
    """Untrained, Keras's MobileNetV3 gives logits of 1e-11."""
    data = random_rows(200), np.arange(200) % 3
    with pytest.raises(GuardError, match="weights were loaded"):
        load_problem(save(linear_model(WEIGHT * 1e-11, BIAS * 0), tmp_path), data)
    small = save(linear_model(WEIGHT * 1e-5, BIAS * 1e-5), tmp_path)
    assert load_problem(small, data[0]).warnings == ()


def test_columns_out_of_order_stop_the_run_and_can_be_put_right(model):
    frame = pd.DataFrame(random_rows(300)).add_prefix("f")
    labels, backward = (frame.to_numpy() @ WEIGHT + BIAS).argmax(1), frame.iloc[:, ::-1]
    assert load_problem(model, (frame, labels)).warnings == ()
    with pytest.raises(GuardError, match=r"change places.*--columns"):
        load_problem(model, (backward, labels))
    assert "in the file's order" in load_problem(model, backward).warnings[0]
    mended = load_problem(model, (backward, labels), columns=frame.columns)
    assert (mended.accuracy, mended.warnings) == (1, ())


@pytest.mark.parametrize(("factor", "shift", "remedy"), [(255, 0, "--eps 2 "), (4, -2, "--mean")])
def test_an_eps_in_levels_over_255_stops_on_images_in_other_units(tmp_path, factor, shift, remedy):
    images = np.float32(np.random.default_rng(0).random((6, 3, 2, 2)) * factor + shift)
    nodes = [make_node("Flatten", ["x"], ["f"]), make_node("MatMul", ["f", "w"], ["y"])]
    model = save(make_model(nodes, ["N", 3, 2, 2], ["N", 3], w=WEIGHT), tmp_path)
    with pytest.raises(GuardError, match=f"--eps 2/255 suits.*{remedy}"):
        calibration.verify(model, images, eps=2 / 255)
    assert len(calibration.verify(model, images, eps=0.1).proven) == 6


def test_texts_that_the_model_spells_otherwise_stop_the_run(tmp_path):
    model, frame = save(scorecard(), tmp_path), applicants(60)
    for spelt, cause in (
        ({"rent": "Rent "}, "has 'Rent ', and the model knows only 'rent'"),
        ({"owner": "1", "rent": "2"}, "does not know in most rows"),
    ):
        with pytest.raises(GuardError, match=f"'home' .*{cause}.*--accept unknown-texts"):
            load_problem(model, frame.replace({"home": spelt}))
    preprocessing = load_problem(model, frame.replace({"home": {"étage": "barge"}})).preprocessing
    assert preprocessing.table[-1].vocabulary == ("owner", "rent", "étage")


@pytest.mark.parametrize(("strays", "is_covered"), [(0, False), (1, False), (40, True)])
def test_unknown_texts_are_covered_only_if_calibration_often_had_one(tmp_path, strays, is_covered):
    frame = applicants(400)
    frame.loc[frame.index < strays, "home"] = "secret barge"
    model = save(scorecard(), tmp_path)
    calibration.calibrate(model, frame, eps=0.4, recall=0.5, out=tmp_path / "b", **PLAIN)
    assert b"barge" not in (tmp_path / "b/manifest.json").read_bytes()
    later = frame[:1].assign(home="tent")
    verdicts = Guard.load(tmp_path / "b").predict(later)
    assert (verdicts.prediction, verdicts.uncovered) == (logit(later) > 0, not is_covered)


@pytest.mark.parametrize("flag", ["categorical", "may_be_missing"])
def test_a_change_without_a_cost_stops_where_it_could_not_count(tmp_path, flag):
    model, frame = save(scorecard(), tmp_path), applicants(20)
    name = "home" if flag == "categorical" else "debt"
    with pytest.raises(GuardError, match=f"give {name}=COST"):
        calibration.verify(model, frame, eps=0.3, **{flag: [name]})
    for eps, given in ((1, [name]), (0.3, {name: 1})):
        assert len(calibration.verify(model, frame, eps=eps, **{flag: given}).proven) == 20


def test_uneven_features_are_told_of(model):
    x = np.float32(random_rows(40) * np.geomspace(1, 1e3, 12))
    assert "--scale std" in load_problem(model, x).warnings[0]
    assert load_problem(model, x, scale="std").warnings == ()
    assert load_problem(model, x / np.linalg.norm(x, axis=1, keepdims=True)).warnings == ()


@pytest.mark.parametrize(("eps", "remedy"), [(2 * 255, "smaller --eps"), (1e-6, "larger --eps")])
def test_an_eps_far_out_is_refused_after_a_few_rows(model, tmp_path, monkeypatch, eps, remedy):
    attacked, real = [], tasks.Attack.__call__
    monkeypatch.setattr(tasks.Attack, "__call__", lambda *a: attacked.extend(a[2]) or real(*a))
    with pytest.raises(GuardError, match=remedy):
        calibration.calibrate(model, random_rows(5000), eps=eps, out=tmp_path / "b")
    assert len(attacked) == 24
    assert list(tmp_path.iterdir()) == [model]


def test_copies_add_no_distinct_input_and_sorting_biases_no_split(model, tmp_path):
    x = random_rows(700)
    x = x[np.argsort((x @ WEIGHT + BIAS).argmax(1))]
    once = calibration.calibrate(model, x, eps=0.1, out=tmp_path / "b").report
    copies = np.concatenate([x, x, x[:5].repeat(60, 0)])
    again = calibration.calibrate(model, copies, eps=0.1).report
    assert again.repeated_rows == 1000
    assert again.by_distinct_input.brittle_rows == pytest.approx(
        once.guarantee.brittle_rows, abs=12
    )
    quarters = np.bincount(np.load(tmp_path / "b/held_out.npz")["row"] // 175)
    np.testing.assert_allclose(quarters, quarters.mean(), atol=18)
    with pytest.raises(GuardError, match="has 5 distinct rows"):
        calibration.calibrate(model, x[:5].repeat(60, 0), eps=0.1)
