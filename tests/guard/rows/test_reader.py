"""The same rows give the same verdicts, in whichever form and through whichever way they come."""

import decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from onnx.helper import make_node
from PIL import Image

import calibration
from calibration.inputs.problem import load_problem
from guard import Client, Guard, GuardError
from support.bundles import NO_CHECKS, PLAIN
from support.graphs import linear_model, make_model, save
from support.running import serving
from support.tables import applicants, logit, scorecard

FRAME = applicants(40, seed=3)
DECISIONS = logit(FRAME) > np.log(0.2 / 0.8)
SHUFFLED = FRAME.assign(note="x").iloc[:, ::-1]
FORMS = {
    "pandas": SHUFFLED,
    "nullable": SHUFFLED.convert_dtypes().astype({"home": "category"}),
    "arrow-backed": SHUFFLED.convert_dtypes(dtype_backend="pyarrow"),
    "objects": SHUFFLED.astype(object).rename(columns=str.upper),
    "repeated name": pd.concat([SHUFFLED, SHUFFLED[["note"]]], axis=1),
    "polars": pl.from_pandas(SHUFFLED),
    "polars categories": pl.from_pandas(SHUFFLED).cast({"home": pl.Categorical, "kids": pl.UInt8}),
    "arrow": pa.table(SHUFFLED),
    "arrow dictionary": pa.table(SHUFFLED.astype({"home": "category"})),
    "record batch": pa.record_batch(SHUFFLED),
    "records": SHUFFLED.to_dict("records"),
    "structured": SHUFFLED.to_records(index=False),
    "lists": FRAME.astype(object).where(FRAME.notna(), None).to_numpy().tolist(),
}
SMALL = {"eps": 0.05, "recall": 0.5, "confidence": 0.5, **PLAIN}
RNG = np.random.default_rng(0)
PIXELS = RNG.integers(256, size=(60, 4, 4, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def models(scorecard_bundle):
    with serving(scorecard_bundle) as server, Client(server.grpc) as client:
        yield Guard.load(scorecard_bundle), client


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gets_the_models_decisions(models, form, tmp_path):
    for model in models:
        for batch in (model.prepare(FORMS[form]), FORMS[form]):
            verdicts = model.predict(batch)
            np.testing.assert_array_equal(verdicts.prediction, DECISIONS)
            assert not verdicts.uncovered.any()
    problem = load_problem(save(scorecard(), tmp_path), FORMS[form], cutoff=0.2)
    np.testing.assert_array_equal(problem.prediction, DECISIONS)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (FRAME.drop(columns="age"), "no column 'age'"),
        (FRAME.assign(age="old"), "row 0, column 'age': 'old' is text"),
        (FRAME.assign(age=pd.Timestamp(0)), "column 'age'"),
        (pd.concat([FRAME, FRAME[["age"]]], axis=1), "2 columns 'age'"),
        ([*FRAME[:1].to_dict("records"), {"age": 3}], "row 1 has no key 'income'"),
        (FRAME[:0], "no rows"),
        (FRAME.iloc[0].to_dict(), "a list with one for each row"),
        (FRAME.rename(columns={"income": "incomeUsd"}), "the nearest is 'incomeUsd'"),
    ],
    ids=range(8),
)
def test_a_table_that_does_not_fit_is_refused_by_name(models, data, cause):
    for read in (models[0].prepare, models[0].predict):
        with pytest.raises(GuardError, match=cause):
            read(data)


@pytest.mark.parametrize("data", [FRAME.to_numpy(), FRAME.iloc[0]], ids=["values", "one row"])
def test_predict_says_what_to_give_in_place_of_an_array_of_objects(models, data):
    for model in models:
        with pytest.raises(GuardError, match=r"give a frame, .* or a list of dicts"):
            model.predict(data)


def calibrated(folder, data, shape, **options):
    weight = np.random.default_rng(1).normal(size=(np.prod(shape), 2))
    nodes = [make_node("Flatten", ["x"], ["f"]), make_node("MatMul", ["f", "w"], ["y"])]
    model = save(make_model(nodes, ["N", *shape], ["N", 2], w=weight - weight.mean(0)), folder)
    calibration.calibrate(model, data, out=folder / "b", **SMALL | options)
    return Guard.load(folder / "b")


def test_numbers_of_any_type_are_those_of_a_table_that_was_calibrated(tmp_path, guard):
    counts = RNG.integers(0, 20, (60, 3))
    frame = pd.DataFrame(counts, columns=list("abc"))
    loaded = calibrated(tmp_path, frame.astype("uint8"), (3,), eps=2)
    as_decimals = pl.from_pandas(frame.map(decimal.Decimal))
    for data in (frame, frame.astype("uint8"), np.uint8(counts), counts.tolist(), as_decimals):
        np.testing.assert_array_equal(loaded.prepare(data), counts)
    np.save(tmp_path / "bytes.npy", np.uint8(counts))
    assert guard("score", tmp_path / "b", tmp_path / "bytes.npy", "-o", tmp_path / "s.npz")[0] == 0
    np.testing.assert_array_equal(
        np.load(tmp_path / "s.npz")["margin"], loaded.predict(frame).margin
    )
    like = load_problem(tmp_path / "b", np.uint8(counts))
    np.testing.assert_array_equal(like.rows(slice(None)), counts)
    with pytest.raises(GuardError, match="may be pixels or plain numbers"):
        load_problem(tmp_path / "model.onnx", np.uint8(counts))
    with pytest.raises(GuardError, match="column 'a': expected finite values, got NaN"):
        loaded.predict(loaded.prepare(np.ma.masked_equal(counts, counts[0, 0])))


@pytest.mark.parametrize("first", [PIXELS, PIXELS / np.float32(255)], ids=["uint8", "floats"])
def test_levels_of_any_integer_type_are_those_of_images_that_were_calibrated(tmp_path, first):
    loaded = calibrated(tmp_path, first, (4, 4, 3))
    dark = PIXELS // 255  # No value says that these are levels.
    for levels in (PIXELS, dark):
        for data in (levels, np.int64(levels), levels.tolist(), np.uint16(levels), levels / 255):
            np.testing.assert_allclose(loaded.prepare(data), levels / 255, atol=1e-7)
    with pytest.raises(GuardError, match="255"):
        loaded.prepare(np.float32(PIXELS))


def test_images_keep_their_levels_for_a_bundle_that_was_calibrated_on_levels(tmp_path, guard):
    loaded = calibrated(tmp_path, np.float32(PIXELS), (4, 4, 3), eps=12)
    np.testing.assert_array_equal(loaded.prepare(PIXELS), PIXELS)
    (tmp_path / "photos").mkdir()
    Image.fromarray(PIXELS[0]).save(tmp_path / "photos/a.png")
    assert guard("score", tmp_path / "b", tmp_path / "photos", "-o", tmp_path / "s.npz")[0] == 0
    assert np.load(tmp_path / "s.npz")["margin"] == loaded.predict(np.float32(PIXELS[:1])).margin


def test_pixels_are_refused_by_a_bundle_of_normalised_images(tmp_path):
    loaded = calibrated(tmp_path, np.float32(PIXELS / 64 - 2), (4, 4, 3), eps=0.2)
    with pytest.raises(GuardError, match="floats of another range"):
        loaded.prepare(PIXELS)


def test_a_table_is_no_tensor_where_the_bundle_normalises(tmp_path):
    frame = pd.DataFrame(RNG.normal(5, 2, (60, 3)), columns=list("abc"))
    loaded = calibrated(tmp_path, frame, (3,), eps=1, mean=5, std=2)
    with pytest.raises(GuardError, match=r"give prepare\(table\)"):
        loaded.predict(frame)


def test_the_models_own_names_match_later_frames_after_an_array(tmp_path):
    x = np.float32(RNG.normal(size=(60, 2)))
    model = save(linear_model(np.eye(2), np.zeros(2)), tmp_path)
    calibration.calibrate(model, x, columns=["a", "b"], out=tmp_path / "b", **SMALL | {"eps": 0.4})
    later = pl.DataFrame({"b": x[:, 1], "a": x[:, 0]})
    np.testing.assert_array_equal(Guard.load(tmp_path / "b").predict(later).prediction, x.argmax(1))


def test_categories_of_numbers_stop_where_trees_may_have_had_their_codes(tmp_path):
    from skl2onnx import to_onnx
    from sklearn.tree import DecisionTreeClassifier

    codes = pd.DataFrame({"term": np.arange(80) % 4, "income": RNG.normal(size=80)}, dtype="f")
    tree = DecisionTreeClassifier().fit(codes.to_numpy(), codes["term"] + codes["income"] > 1.5)
    model = save(to_onnx(tree, codes.to_numpy()), tmp_path)
    calibration.calibrate(model, codes, eps=0.2, freeze="term", out=tmp_path / "b", **NO_CHECKS)
    loaded = Guard.load(tmp_path / "b")
    own = codes.astype({"term": int}).astype({"term": "category"})
    np.testing.assert_array_equal(loaded.prepare(own), codes)
    months = codes.assign(term=pd.Categorical(12 * (np.arange(80) % 4 + 1)))
    months.to_parquet(tmp_path / "months.parquet")
    for attempt in (
        lambda: loaded.prepare(months[:1]),
        lambda: loaded.predict(pa.table(months)),
        lambda: load_problem(model, months),
        lambda: load_problem(tmp_path / "b", tmp_path / "months.parquet"),
    ):
        with pytest.raises(GuardError, match=r"'term' has the categories \[12, 24, 36, 48\]"):
            attempt()
    linear = save(linear_model(np.eye(2), np.zeros(2)), tmp_path)
    assert load_problem(linear, months).rows(slice(4))[:, 0].tolist() == [12, 24, 36, 48]
