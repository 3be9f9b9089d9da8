"""The usual mistakes are told before the long work, with the flag that mends them."""

import numpy as np
import pandas as pd
import pytest

import calibration
from calibration.inputs.problem import load_problem
from calibration.running import tasks
from guard import GuardError
from support.graphs import linear_model, random_linear, random_rows, save
from support.outside import RESNET, shared

pytestmark = pytest.mark.slow

WEIGHT, BIAS = random_linear(3)


@pytest.fixture
def model(tmp_path):
    return save(linear_model(WEIGHT, BIAS), tmp_path)


@pytest.mark.parametrize(
    ("name", "data", "options", "advice"),
    [
        ("resnet_2b", "cifar10", RESNET, None),
        ("resnet_2b", "cifar10", {}, "With --mean 0.4"),
        ("resnet_2b", "cifar10", {"std": 1 / 255}, "With --mean 0.4"),
        ("cifar10_small", "cifar10", RESNET, "With --mean 0 --std 1 "),
    ],
)
def test_a_wrong_normalisation_is_told_with_a_better_one(name, data, options, advice):
    files = shared(f"models/{name}.onnx"), shared(f"data/{data}_test.npz")
    warnings = load_problem(*files, limit=300, **options).warnings
    assert [advice in warning for warning in warnings] == ([True] if advice else [])


def test_one_class_is_doubted_unless_the_labels_agree(model):
    x = np.float32(random_rows(200) + 5 * WEIGHT[:, 2])
    assert "same class: check --mean" in load_problem(model, x).warnings[0]
    assert load_problem(model, (x, np.full(200, 2))).warnings == ()


def test_scores_that_tie_point_to_the_weights_and_small_ones_do_not(tmp_path):
    """Untrained, Keras's MobileNetV3 gives logits of 1e-11."""
    data = random_rows(200), np.arange(200) % 3
    (doubt,) = load_problem(save(linear_model(WEIGHT * 1e-11, BIAS * 0), tmp_path), data).warnings
    assert "weights were loaded" in doubt
    small = save(linear_model(WEIGHT * 1e-5, BIAS * 1e-5), tmp_path)
    assert load_problem(small, data[0]).warnings == ()


def test_columns_out_of_order_are_told_of_and_can_be_put_right(model):
    frame = pd.DataFrame(random_rows(300)).add_prefix("f")
    labels, backward = (frame.to_numpy() @ WEIGHT + BIAS).argmax(1), frame.iloc[:, ::-1]
    assert load_problem(model, (frame, labels)).warnings == ()
    assert "change places" in load_problem(model, (backward, labels)).warnings[-1]
    assert "in the file's order" in load_problem(model, backward).warnings[0]
    mended = load_problem(model, (backward, labels), columns=frame.columns)
    assert (mended.accuracy, mended.warnings) == (1, ())


def test_uneven_features_are_told_of(model):
    x = np.float32(random_rows(40) * np.geomspace(1, 1e3, 12))
    assert "--scale std" in load_problem(model, x).warnings[0]
    assert load_problem(model, x, scale="std").warnings == ()


@pytest.mark.parametrize(("eps", "remedy"), [(2 * 255, "smaller --eps"), (1e-6, "larger --eps")])
def test_an_eps_far_out_is_refused_after_a_few_rows(model, tmp_path, monkeypatch, eps, remedy):
    attacked, real = [], tasks.confirmed_margins
    monkeypatch.setattr(tasks, "confirmed_margins", lambda *a: attacked.extend(a[1]) or real(*a))
    with pytest.raises(GuardError, match=remedy):
        calibration.calibrate(model, random_rows(5000), eps=eps, out=tmp_path / "b")
    assert len(attacked) == 24
    assert list(tmp_path.iterdir()) == [model]


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize(("is_sorted", "limit"), [(True, 600), (True, None), (False, 600)])
def test_a_limit_that_cuts_sorted_data_draws_a_warning(model, labelled, is_sorted, limit):
    x = random_rows(1000)
    y = (x @ WEIGHT + BIAS).argmax(1)
    order = np.argsort(y) if is_sorted else slice(None)
    warnings = load_problem(model, (x[order], y[order] if labelled else None), limit=limit).warnings
    assert ["lopsidedly" in warning for warning in warnings] == [True] * (is_sorted and bool(limit))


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
    np.testing.assert_allclose(quarters, 87, atol=18)
    with pytest.raises(GuardError, match="has 5 distinct rows"):
        calibration.calibrate(model, x[:5].repeat(60, 0), eps=0.1)
