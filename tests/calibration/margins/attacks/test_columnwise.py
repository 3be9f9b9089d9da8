"""Whole numbers, categories and missing values, against enumeration and the original model."""

import math
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from calibration.margins.attacks.knapsack import Knapsack, Options
from calibration.margins.threats.columns import Columns
from calibration.margins.threats.threat_model import ThreatModel
from exact_table import feed, open_model
from guard import GuardError
from guard.bundle.columns import Column
from support.graphs import ORDERS, exact_margin, linear_model, random_linear, save
from support.measuring import attack
from support.tables import GAP_COST, HOMES, THREAT, applicants, enumerated_margins, logit, scorecard

FRAME = applicants(48)


@pytest.mark.slow
@pytest.mark.parametrize("norm", ORDERS)
def test_a_linear_models_margins_are_those_of_enumeration(tmp_path, norm):
    model = save(scorecard(), tmp_path)
    found = attack(model, FRAME, norm, cutoff=0.2, **THREAT)
    exact = enumerated_margins(FRAME, math.log(0.2 / 0.8), norm)
    np.testing.assert_allclose(found["margin"], exact, rtol=0.02, atol=1e-4)

    examples = pd.DataFrame(found["example"], columns=FRAME.columns)
    examples["home"] = examples["home"].map(dict(enumerate(sorted(HOMES))))
    assert (examples[["kids", "age"]] % 1 == 0).all(axis=None)
    assert examples["kids"].between(0, 6).all()
    assert examples["home"].isna().tolist() == FRAME["home"].isna().tolist()
    assert (examples["home"].fillna("") != FRAME["home"].fillna("")).any()
    assert (examples["debt"].isna() != FRAME["debt"].isna()).any()
    session = open_model(model)
    before, after = (session.run(None, feed(session, f))[0][:, 0] > 0.2 for f in (FRAME, examples))
    assert found["prediction"].tolist() == before.tolist() == (~after).tolist()


@pytest.mark.slow
def test_a_cost_that_equals_eps_counts(tmp_path):
    frame = applicants(128)
    at_the_cost = enumerated_margins(frame, 0, "linf") == GAP_COST
    found = attack(save(scorecard(), tmp_path), frame, **THREAT)
    assert at_the_cost.sum() > 20
    assert (found["margin"][at_the_cost] <= GAP_COST).all()


def test_without_flags_missing_values_and_texts_stay_and_integers_move_by_whole_numbers(tmp_path):
    found = attack(save(scorecard(), tmp_path), FRAME[:20])
    examples = pd.DataFrame(found["example"], columns=FRAME.columns)
    homes = examples["home"].map(dict(enumerate(sorted(HOMES))))
    assert homes.fillna("").tolist() == FRAME["home"][:20].fillna("").tolist()
    assert examples["debt"].isna().tolist() == FRAME["debt"][:20].isna().tolist()
    assert (examples["kids"] % 1 == 0).all()
    assert (examples["kids"] != FRAME["kids"][:20]).any()
    assert (examples["age"] % 1 != 0).any()


@pytest.mark.slow
@pytest.mark.parametrize("norm", ORDERS)
def test_whole_numbers_alone_among_several_classes(tmp_path, norm):
    weight, bias = random_linear(classes=5, features=4)
    x = np.float32(np.random.default_rng(0).integers(-3, 4, (24, 4)))
    found = attack(save(linear_model(weight, bias), tmp_path), x, norm, integer="auto")
    steps = np.array(list(product(range(-6, 7), repeat=4)))
    lengths = np.linalg.norm(steps, ORDERS[norm], axis=1)
    classes = ((x[:, None] + steps) @ weight + bias).argmax(2)
    exact = np.where(classes != found["prediction"][:, None], lengths, np.inf).min(1)
    assert (exact > exact_margin(weight, bias, x, norm)).all()
    np.testing.assert_allclose(found["margin"], exact, rtol=0.02)


def test_a_rows_margin_does_not_depend_on_the_others(tmp_path):
    model = save(scorecard(), tmp_path)
    options = THREAT | {"may_be_missing": None}
    together, alone = (attack(model, rows, **options) for rows in (FRAME[:9], FRAME[4:5]))
    assert together["margin"][4] == pytest.approx(alone["margin"][0], rel=1e-4)


@pytest.mark.slow
def test_codes_that_an_encoder_reads_stay_among_its_categories(tmp_path, caplog):
    frame = pd.DataFrame({"x": FRAME["income"], "code": np.float32(FRAME["kids"] % 3 * 2)})
    encoder = make_column_transformer((OneHotEncoder(), ["code"]), remainder="passthrough")
    pipeline = make_pipeline(encoder, LogisticRegression()).fit(frame, logit(FRAME) > -1)
    model = save(to_onnx(pipeline, frame[:1]), tmp_path)
    moving = attack(model, frame, scale={"code": 10})
    assert "--categorical" in caplog.text
    frozen = attack(model, frame, freeze=["code"])
    exact = np.abs(pipeline.decision_function(frame) / pipeline[1].coef_[0, -1])
    np.testing.assert_allclose(frozen["margin"], exact, rtol=0.02)
    assert (moving["margin"] <= 1.001 * frozen["margin"]).all()
    assert (moving["margin"] < 0.9 * frozen["margin"]).any()
    examples = pd.DataFrame(moving["example"], columns=frame.columns)
    assert (pipeline.predict(examples) != pipeline.predict(frame)).all()
    with pytest.raises(GuardError, match=r"'code' holds 1\.0, for which the model has no answer"):
        attack(model, frame.replace(2, 1))


@given(st.integers(0, 10_000), st.sampled_from([1, 2, math.inf]))
def test_the_knapsack_finds_the_best_combination_for_each_budget(seed, order):
    rng, bins = np.random.default_rng(seed), 6
    sizes = np.c_[np.zeros(3, int), rng.integers(0, bins + 3, (3, 3))]
    gains = rng.normal(size=sizes.shape)
    shares = (sizes / bins) ** (1 if order == math.inf else 1 / order)
    places = torch.arange(4.0)[None]
    options = [
        Options(places, *torch.tensor(np.float32(pair))[:, None])
        for pair in zip(shares, gains, strict=True)
    ]
    chosen = Knapsack(options, order, bins).choice(torch.arange(bins + 1)[None])[0].long().numpy()
    spent = max if order == math.inf else sum
    for budget, choice in enumerate(chosen):
        fitting = [c for c in product(range(4), repeat=3) if spent(sizes[range(3), c]) <= budget]
        assert tuple(choice) in fitting
        best = max(gains[range(3), c].sum() for c in fitting)
        assert gains[range(3), choice].sum() == pytest.approx(best, abs=1e-5)


@given(st.integers(0, 10_000), st.floats(0, 3))
def test_a_change_that_is_cut_to_a_radius_is_still_a_real_row(seed, radius):
    rng = np.random.default_rng(seed)
    table = (
        Column(),
        Column(integer=True),
        Column(categories=(0.0, 4.0, 9.0), category_cost=1.0),
        Column(missing_cost=2.0),
    )
    columns = Columns.of(ThreatModel("linf", scale=(0.5, 3, 0, 1), table=table), 4)
    x, y = torch.tensor(
        [
            [rng.normal(), rng.integers(20), rng.choice([0, 4, 9]), rng.choice([np.nan, 1.5])]
            for _ in "xy"
        ]
    ).float()
    cut = columns.within(x, y, torch.tensor(radius))
    assert columns.length(x, cut) <= radius + 1e-5
    assert cut[1] % 1 == 0
    assert cut[2] == (y if radius >= 1 else x)[2]
    assert cut[3].isnan() == (y if radius >= 2 else x)[3].isnan()
