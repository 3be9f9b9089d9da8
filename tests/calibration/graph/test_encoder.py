"""Inputs as exporters declare them, against closed forms and the model's own file."""

import numpy as np
import pandas as pd
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

import calibration
from calibration.inputs.problem import load_problem
from guard import Client, Guard, GuardError
from support.composed import F32, F64, I64, ML, Builder, session
from support.graphs import exact_margin, random_linear, random_rows, save
from support.measuring import attack
from support.running import serving

QUICK = {"effort": "fast", "adaptive_attack": False, "clever": False, "scorer": "logit"}
PICTURES = np.random.default_rng(0).integers(70, 186, (12, 5, 5, 3), np.uint8)
KERNEL = np.random.default_rng(1).normal(size=(4, 3, 5, 5))
KERNEL -= KERNEL.mean((1, 2, 3), keepdims=True)
PLANES = PICTURES.transpose(0, 3, 1, 2).reshape(12, -1) / 255
EXACT = exact_margin(KERNEL.reshape(4, -1).T, 0, PLANES)


def test_with_every_axis_free_the_channels_go_where_the_convolution_takes_them(tmp_path):
    b = Builder()
    model = b.model(y=b.Flatten(b.Conv(b.input("x", shape="nchw"), KERNEL)))
    np.testing.assert_allclose(attack(save(model, tmp_path), PICTURES)["margin"], EXACT, 1e-3)


def test_a_graph_that_adds_the_batch_axis_itself_takes_rows_like_any_other(tmp_path):
    b = Builder()
    pixels = b.Div(b.Cast(b.input("image", TensorProto.UINT8, ["h", "w", 3]), to=F32), 255.0)
    batch = b.Unsqueeze(b.Transpose(pixels, perm=[2, 0, 1]), [0])
    found = attack(save(b.model(y=b.Flatten(b.Conv(batch, KERNEL))), tmp_path), PICTURES)
    np.testing.assert_allclose(255 * found["margin"], np.ceil(255 * EXACT), 1e-4)


def test_a_mask_must_be_held_and_takes_the_length_of_the_signal(tmp_path):
    b, (weight, bias), x = Builder(), random_linear(3), random_rows(10)
    signal, mask = b.input("x", shape=["n", "steps"]), b.input("mask", I64, ["n", "steps"])
    model = save(b.model(y=b.Gemm(b.Mul(signal, b.Cast(mask, to=F32)), weight, bias)), tmp_path)
    with pytest.raises(GuardError, match=r"'mask'.*--hold"):
        load_problem(model, x, input="x")
    assert load_problem(model, x, hold={"mask": 1}).model.spec.input_map.held[0].shape == (-1, 12)
    found = attack(model, x, hold={"mask": 1})
    np.testing.assert_allclose(found["margin"], exact_margin(weight, bias, x), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [I64, TensorProto.STRING])
def test_numbers_and_codes_in_blocks_are_a_table_and_are_served_as_blocks(tmp_path, kind):
    b, words, effect = Builder(), np.array(["n", "s", "e", "w"]), np.array([0.5, -1, 0.2, 0])
    numbers, codes = b.input("numbers"), b.input("codes", kind)
    if kind != I64:
        codes = b.LabelEncoder(codes, domain=ML, keys_strings=words, values_int64s=range(4))
    model = b.model(y=b.ReduceSum(b.Concat(numbers, b.Gather(effect, codes), axis=1), [1]))
    x, drawn = random_rows(200, 2), np.random.default_rng(0).integers(0, 4, (200, 2))
    cells = drawn if kind == I64 else words[drawn]
    frame = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "c": cells[:, 0], "d": cells[:, 1]})
    z, out = x.sum(1) + effect[drawn].sum(1), tmp_path / "b"
    calibration.calibrate(
        save(model, tmp_path), frame, eps=0.5, freeze=["c", "d"], out=out, **QUICK
    )
    np.testing.assert_allclose(np.load(out / "margins.npz")["margin"], abs(z) / 2, 0.01, 1e-4)
    with serving(out) as server, Client(server.grpc) as client:
        assert client.predict(client.prepare(frame)).prediction.tolist() == (z > 0).tolist()
    with pytest.raises(GuardError, match=r"\['numbers', 'codes'\].*--input"):
        load_problem(tmp_path / "model.onnx", frame[["a", "b"]])


def test_a_column_that_the_exporter_renamed_is_found(tmp_path):
    b, x = Builder(), random_rows(10, 2)
    first, second = (b.input(name, shape=["n", 1]) for name in ("_1st_floor", "area"))
    frame = pd.DataFrame({"area": x[:, 1], "1st floor": x[:, 0]})
    problem = load_problem(save(b.model(y=b.Sub(first, second)), tmp_path), frame)
    assert problem.prediction.tolist() == (x[:, 0] > x[:, 1]).tolist()


@pytest.mark.slow
def test_dates_that_float32_would_round_keep_their_days_from_the_file_to_the_flag(guard, tmp_path):
    b, rng = Builder(), np.random.default_rng(0)
    day, amount = (b.input(name, F64, ["n", 1]) for name in ("day", "amount"))
    since = b.Sub(day, b.Cast(20240115, to=F64))
    model = save(b.model(y=b.Add(since, amount)), tmp_path)
    frame = pd.DataFrame(
        {"day": rng.integers(20240113, 20240118, 200), "amount": rng.normal(size=200)}
    )
    frame.to_csv(data := tmp_path / "x.csv", index=False)
    z = (frame["day"] - 20240115 + frame["amount"]).to_numpy()

    bounds = {"day": (20240101, 20240131)}
    found = calibration.verify(model, data, eps=1.2, feature_bounds=bounds, effort="fast")
    assert found.prediction.tolist() == (z > 0).tolist()
    assert found.confirmed[abs(z) < 2.15].all()  # By one whole day, and by the amount.
    examples = found.example[found.confirmed]
    assert np.abs(examples - frame.to_numpy()[found.confirmed]).max() <= 1.2 + 1e-6
    (after,) = session(b.model(y=b.Add(since, amount))).run(
        None, {"day": examples[:, :1], "amount": examples[:, 1:]}
    )
    assert ((after[:, 0] > 0) != (z > 0)[found.confirmed]).all()

    calibration.calibrate(model, data, eps=1.2, feature_bounds=bounds, out=tmp_path / "b", **QUICK)
    loaded = Guard.load(tmp_path / "b")
    verdicts = loaded.predict(loaded.prepare(frame))
    assert (verdicts.prediction.tolist(), verdicts.uncovered.any()) == ((z > 0).tolist(), False)
    assert guard("score", tmp_path / "b", data, "-o", tmp_path / "s.npz")[0] == 0
    assert np.load(tmp_path / "s.npz")["prediction"].tolist() == (z > 0).tolist()


def test_sparse_weights_are_read(tmp_path):
    b, weight, x = Builder(), np.float32([[0, 2, 0], [-1, 0, 0]]), random_rows(10, 2)
    model = b.model(y=b.MatMul(b.input("x"), weight))
    values = numpy_helper.from_array(np.float32([2, -1]), model.graph.initializer.pop().name)
    places = numpy_helper.from_array(np.array([1, 3]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [2, 3]))
    np.testing.assert_allclose(load_problem(save(model, tmp_path), x).logits, x @ weight, 1e-6)


def test_a_module_in_bfloat16_is_told_to_take_float32():
    with pytest.raises(GuardError, match=r"\.float\(\)"):
        load_problem(torch.nn.Linear(12, 3).bfloat16(), random_rows(5))
