"""XGBoost and LightGBM as MODEL, against the libraries' own predictions."""

import json

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost

import calibration
from calibration.config import ScoreSettings
from calibration.inputs.problem import load_problem
from calibration.sources.native.loading import from_object
from calibration.workflows.score import Job, score
from guard import Guard, GuardError
from guard.backends.onnx_runtime import open_session
from guard.bundle.folder import read_bundle
from support.native import applicants, lgb, verified, xgb
from support.outside import shared

FRAME, RISK = applicants()
BAD, GRADE = (RISK > 0).astype(int), np.digitize(RISK, [-0.7, 0.7])
LABELS = np.stack([BAD, FRAME["term"] == 36], axis=1).astype(int)
NUMBERS = FRAME[["net income", "balance"]]
CODES = FRAME.assign(job=FRAME["job"].cat.codes.replace(-1, np.nan), term=FRAME["term"].cat.codes)


def saved(model, folder, suffix=".json"):
    is_xgboost = isinstance(model, xgboost.XGBModel | xgboost.Booster)
    path = folder / f"model{suffix if is_xgboost else '.txt'}"
    getattr(model, "booster_", model).save_model(path)
    return path


def converted_probabilities(model, frame):
    session = open_session(from_object(model).proto.SerializeToString(), threads=1)
    kinds = {"tensor(float)": np.float32, "tensor(double)": np.float64}
    feed = {}
    for own, name in zip(session.get_inputs(), frame, strict=True):
        if own.type in kinds:
            feed[own.name] = frame[[name]].astype(float).to_numpy(kinds[own.type])
        else:
            feed[own.name] = frame[[name]].astype(object).fillna("").to_numpy(object)
    return session.run(["probabilities"], feed)[0]


def awkward(frame):
    """New rows, with gaps where training had none, and with zeros and the numbers beside them."""
    rng, frame = np.random.default_rng(1), frame.copy()
    for name in frame.select_dtypes(float).columns.difference(["job"]):
        odd = rng.choice([0, 1e-36, -1e-35, 2e-35, -2e-35, -1, 1e20], len(frame))
        frame[name] = np.where(rng.random(len(frame)) < 0.3, odd, frame[name])
    return frame.mask(rng.random(frame.shape) < 0.15)


ORDERED = FRAME.assign(job=FRAME["job"].cat.as_ordered())
UNUSED = FRAME.assign(only=pd.Categorical(["x"] * len(FRAME)))[["only", *FRAME]]
VARIANTS = {
    "xgboost": (xgb(), FRAME, BAD),
    "xgboost with one-hot splits": (xgb(max_cat_to_onehot=9), FRAME, BAD),
    "xgboost with a base score": (xgb(base_score=0.2), FRAME, BAD),
    "xgboost dart": (xgb(booster="dart", rate_drop=0.3), FRAME, BAD),
    "xgboost forest": (xgb(num_parallel_tree=3, subsample=0.7), FRAME, GRADE),
    "xgboost pruned": (xgb(tree_method="exact", gamma=8, enable_categorical=False), NUMBERS, BAD),
    "xgboost softmax": (xgb(objective="multi:softmax"), FRAME, GRADE),
    "xgboost vector leaves": (xgb(multi_strategy="multi_output_tree"), NUMBERS, GRADE),
    "xgboost labels": (xgb(), FRAME, LABELS),
    "xgboost missing=0": (xgb(missing=0), NUMBERS, BAD),
    "xgboost missing=-1": (xgb(missing=-1), NUMBERS.fillna(-1), BAD),
    "xgboost codes": (xgb(feature_types=["q", "c", "q", "c"]), CODES, BAD),
    "lightgbm": (lgb(), FRAME, BAD),
    "lightgbm zero as missing": (lgb(zero_as_missing=True), FRAME, BAD),
    "lightgbm without missing": (lgb(use_missing=False), FRAME, BAD),
    "lightgbm sigmoid": (lgb(sigmoid=0.6), FRAME, BAD),
    "lightgbm rf": (lgb(boosting_type="rf", subsample=0.7, subsample_freq=1), FRAME, GRADE),
    "lightgbm dart": (lgb(boosting_type="dart"), FRAME, BAD),
    "lightgbm one against the rest": (lgb(objective="multiclassova", sigmoid=2), FRAME, GRADE),
    "lightgbm cross-entropy": (lgb(objective="cross_entropy"), FRAME, BAD),
    "lightgbm ordered": (lgb(), ORDERED, BAD),
    "lightgbm unused category": (lgb(), UNUSED, BAD),
    "lightgbm bare leaves": (lgb(min_split_gain=40), FRAME, GRADE),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_graph_gives_the_librarys_probabilities(variant):
    model, frame, labels = VARIANTS[variant]
    rows = pd.concat([frame, awkward(frame)])
    expected = model.fit(frame, labels).predict_proba(rows)
    np.testing.assert_allclose(converted_probabilities(model, rows), expected, atol=2e-6)


@pytest.mark.parametrize(
    "variant",
    [
        "xgboost forest",
        "xgboost labels",
        "xgboost missing=0",
        "xgboost codes",
        "lightgbm zero as missing",
        "lightgbm one against the rest",
    ],
)
def test_every_row_is_settled_and_every_example_flips_the_library(variant):
    model, frame, labels = VARIANTS[variant]
    verified(model.fit(frame, labels), frame[:80], model.predict, eps=0.1)


@pytest.mark.parametrize(("make", "suffix"), [(xgb, ".json"), (xgb, ".ubj"), (lgb, ".txt")])
def test_a_file_takes_its_columns_by_name_and_its_categories_as_spelt(make, suffix, tmp_path):
    model = make().fit(FRAME, BAD)
    FRAME[:80].assign(note="x").iloc[:, ::-1].to_csv(tmp_path / "rows.csv", index=False)
    verified(
        saved(model, tmp_path, suffix),
        FRAME[:80],
        lambda rows: model.predict_proba(rows)[:, 1] > 0.3,
        tmp_path / "rows.csv",
        cutoff=0.3,
    )


@pytest.mark.slow
@pytest.mark.parametrize("make", [xgb, lgb])
@pytest.mark.parametrize(
    ("table", "numeric"), [("credit_raw", ["Time"]), ("lending", ["term", "addr_state"])]
)
def test_credit_models_go_from_their_own_file_to_proofs(make, table, numeric, tmp_path):
    whole = pd.read_csv(shared(f"tables/{table}.csv"))
    if table == "lending":
        whole["sub_grade"] = whole["sub_grade"].map(lambda n: f"{'ABCDEFG'[n // 5]}{n % 5 + 1}")
    frame = whole.drop(columns="bad")
    texts = frame.select_dtypes(exclude="number").columns
    frame = frame.astype(dict.fromkeys([*texts, *numeric], "category"))
    model = make(n_estimators=40).fit(frame[300:], whole["bad"][300:])
    whole[:300].to_csv(tmp_path / "rows.csv", index=False)
    verified(
        saved(model, tmp_path),
        frame[:300],
        lambda rows: model.predict_proba(rows)[:, 1] > 0.15,
        tmp_path / "rows.csv",
        cutoff=0.15,
        eps=0.1,
    )


@pytest.mark.parametrize("make", [xgb, lgb])
def test_a_bundle_answers_as_the_library_does_and_is_a_model_itself(make, tmp_path):
    model, bundle = make().fit(FRAME, BAD), tmp_path / "bundle"
    calibration.calibrate(saved(model, tmp_path), FRAME, eps=0.2, scale="std", out=bundle)
    guard, fresh = Guard.load(bundle), applicants(60, seed=1)[0]
    sent = fresh.astype({"job": object, "term": int}).iloc[:, ::-1]
    sent.loc[0, "job"], sent.loc[1, "term"] = "pilot", 18
    fresh.loc[0, "job"] = fresh.loc[1, "term"] = np.nan
    verdicts = guard.predict(guard.prepare(sent))
    np.testing.assert_allclose(
        verdicts.outputs["probabilities"], model.predict_proba(fresh), atol=1e-6
    )
    assert verdicts.uncovered[0]
    assert read_bundle(bundle).manifest.model.input_map.columns == tuple(FRAME)
    for keywords in ({"model": bundle}, {"model": model, "like": bundle}):
        again = calibration.verify(data=fresh[2:], **keywords)
        np.testing.assert_array_equal(again.confirmed, verdicts.brittle[2:])


def test_a_model_without_names_takes_columns_by_place(tmp_path):
    rows = CODES.to_numpy()
    model = lgb().fit(rows, BAD, categorical_feature=[1, 3])
    verified(saved(model, tmp_path), CODES[:80], lambda some: model.predict(some.to_numpy()))


def test_early_stopping_counts_as_it_does_for_the_class_that_saved_the_model(tmp_path, caplog):
    model = xgb(n_estimators=60, learning_rate=1, early_stopping_rounds=10)
    model.fit(FRAME[:300], BAD[:300], eval_set=[(FRAME[300:], BAD[300:])], verbose=False)
    booster = model.get_booster()
    whole = booster.predict(xgboost.DMatrix(FRAME, enable_categorical=True)) > 0.5
    assert (whole != model.predict(FRAME)).any()
    for source in (model, saved(model, tmp_path)):
        np.testing.assert_array_equal(load_problem(source, FRAME).prediction, model.predict(FRAME))
    np.testing.assert_array_equal(load_problem(saved(booster, tmp_path), FRAME).prediction, whole)
    assert f"booster[:{model.best_iteration + 1}]" in caplog.text


def test_a_value_that_float32_would_carry_over_a_threshold_keeps_its_side(tmp_path):
    frame = pd.DataFrame({"rate": np.tile([0.1, 0.2, 0.4, 0.5], 30), "age": np.arange(120) / 7})
    model = lgb().fit(frame, frame["rate"] > 0.3)
    rows = frame.assign(rate=np.tile([0.1, 0.3, 0.4, 0.5], 30))
    assert (model.predict(rows) != model.predict(rows.astype(np.float32))).any()
    verified(model, rows, model.predict, eps=0.1)
    calibration.calibrate(model, rows, eps=0.1, scale="std", out=tmp_path / "bundle")
    served = Guard.load(tmp_path / "bundle")
    rows.to_csv(tmp_path / "rows.csv", index=False)
    score(served, tmp_path / "rows.csv", ScoreSettings(), Job(out=tmp_path / "scores.npz"))
    scored = np.load(tmp_path / "scores.npz")
    for decisions in (served.predict(served.prepare(rows)).prediction, scored["prediction"]):
        np.testing.assert_array_equal(decisions, model.predict(rows))


def test_an_example_flips_lightgbm_in_the_digits_that_are_written():
    """Its threshold lies just above 0.3, and the float32 past that is written as 0.3."""
    frame = pd.DataFrame({"rate": np.tile([0.1, 0.2, 0.4, 0.5], 30), "age": np.arange(120) / 7})
    model = lgb().fit(frame, frame["rate"] > 0.3)
    found = calibration.verify(model, frame, eps=0.15)
    written = pd.DataFrame(found.example[found.confirmed].astype(str).astype(float), None, [*frame])
    assert len(written) == 60
    assert (model.predict(written) != found.prediction[found.confirmed]).all()


def test_a_file_from_before_xgboost_stored_categories_takes_their_codes(tmp_path):
    """Such a file has a bare base score, and NaN as the threshold of a split on categories."""
    model = xgb().fit(FRAME, BAD)
    dump = json.loads(model.get_booster().save_raw("json"))
    sizes, trees = dump["learner"]["learner_model_param"], dump["learner"]["gradient_booster"]
    sizes["base_score"], dump["version"] = sizes["base_score"].strip("[]"), [2, 1, 4]
    del trees["model"]["cats"]
    for tree in trees["model"]["trees"]:
        for node in tree["categories_nodes"]:
            tree["split_conditions"][node] = np.nan
    (path := tmp_path / "old.json").write_text(json.dumps(dump, separators=(",", ":")))
    np.testing.assert_array_equal(load_problem(path, CODES).prediction, model.predict(FRAME))
    with pytest.raises(GuardError, match=r"'job'.*is text"):
        load_problem(path, FRAME.astype({"job": object, "term": int}))


def test_values_are_refused_where_the_model_knows_only_codes():
    model = xgb(feature_types=["q", "c", "q", "c"]).fit(CODES, BAD)
    with pytest.raises(GuardError, match=r"'term' holds \[12.0.*codes"):
        load_problem(model, CODES.assign(term=FRAME["term"].astype(int)))


ACCENTS = FRAME.assign(job=FRAME["job"].cat.rename_categories({"clerk": "employé"}))
AMBIGUOUS = pd.DataFrame({"a": BAD, "b": pd.Categorical(5 + BAD[::-1], ordered=True)})
REFUSED = {
    "is a regressor": lambda: xgboost.XGBRegressor(n_estimators=2).fit(NUMBERS, RISK),
    "is a ranker": lambda: xgboost.XGBRanker(n_estimators=2).fit(NUMBERS, GRADE, qid=0 * BAD),
    "gives no probabilities": lambda: xgb(objective="binary:hinge").fit(NUMBERS, BAD),
    "gblinear": lambda: xgb(booster="gblinear", max_depth=None).fit(NUMBERS, BAD),
    "outside ASCII": lambda: xgb().fit(ACCENTS, BAD),
    "objective 'regression'": lambda: lightgbm.LGBMRegressor(verbose=-1).fit(NUMBERS, RISK),
    "linear trees": lambda: lgb(linear_tree=True).fit(NUMBERS, BAD),
    "to which columns": lambda: lgb().fit(AMBIGUOUS, BAD),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_read_rightly_is_refused_by_name(cause, tmp_path):
    with pytest.raises(GuardError, match=cause):
        load_problem(saved(REFUSED[cause](), tmp_path), FRAME)


@pytest.mark.parametrize(("make", "suffix"), [(xgb, ".json"), (xgb, ".ubj"), (lgb, ".txt")])
def test_a_damaged_file_is_refused(make, suffix, tmp_path):
    path = saved(make().fit(FRAME, BAD), tmp_path, suffix)
    content = path.read_bytes()
    for damaged in (b"", b"{}", content[: len(content) // 2], content.replace(b"left_chil", b"x")):
        path.write_bytes(damaged)
        with pytest.raises(GuardError, match=r"cannot load|is empty"):
            load_problem(path, FRAME)
