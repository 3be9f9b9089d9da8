import numpy as np
import onnx
import pytest
import torch
from onnx.helper import make_node

from calibration.graph.ops import OPERATORS
from calibration.inputs.problem import load_problem
from guard import GuardError
from support.graphs import linear_model, make_model, random_linear, random_rows, save

WEIGHT, BIAS = random_linear(3)


def assert_right_logits(problem, expected):
    rows = problem.rows(slice(None))
    np.testing.assert_allclose(problem.logits, expected, atol=1e-4)
    ours = problem.classifier.logits(torch.tensor(rows)).numpy()
    np.testing.assert_allclose(ours, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("batch", "shape", "fixed_batch"),
    [
        (1, [1, 12], None),
        (1, [1, -1], None),
        ("N", [1, 12], None),
        (4, [4, 12], None),
        # Freeing the first size cannot mend these, so they run at their own batch size.
        (1, [3, 4], 1),
        (4, [6, 8], 4),
    ],
)
def test_a_baked_in_batch_size_never_mixes_rows(tmp_path, batch, shape, fixed_batch):
    nodes = [
        make_node("Reshape", ["x", "shape"], ["reshaped"]),
        make_node("Reshape", ["reshaped", "back"], ["flat"]),
        make_node("MatMul", ["flat", "w"], ["y"]),
    ]
    model = make_model(nodes, [batch, 12], [batch, 3], shape=shape, back=[-1, 12], w=WEIGHT)
    x = random_rows(5)
    problem = load_problem(save(model, tmp_path), x)
    assert problem.model.spec.fixed_batch == fixed_batch
    assert_right_logits(problem, x @ WEIGHT)


def mean_over_the_batch(batch):
    nodes = [
        make_node("ReduceMean", ["x"], ["mean"], axes=[0]),
        make_node("Add", ["x", "mean"], ["sum"]),
        make_node("MatMul", ["sum", "w"], ["y"]),
    ]
    return make_model(nodes, [batch, 12], [batch, 3], w=WEIGHT)


def test_a_graph_that_would_mix_rows_runs_one_at_a_time(tmp_path):
    x = random_rows(5)
    assert_right_logits(load_problem(save(mean_over_the_batch(1), tmp_path), x), 2 * x @ WEIGHT)


def test_a_graph_that_must_mix_rows_is_refused(tmp_path):
    with pytest.raises(GuardError, match="depends on the others in its batch"):
        load_problem(save(mean_over_the_batch(4), tmp_path), random_rows(5))


def test_a_random_model_is_refused(tmp_path):
    nodes = [make_node("Dropout", ["x", "ratio", "train"], ["y"])]
    model = make_model(nodes, ["N", 64], ["N", 64], ratio=0.5, train=True)
    with pytest.raises(GuardError, match="differently each time"):
        load_problem(save(model, tmp_path), random_rows(5, 64))


def test_an_operator_that_we_compute_wrongly_is_left_to_onnx_runtime(tmp_path, monkeypatch):
    monkeypatch.setitem(OPERATORS, "Sin", lambda _, x: x.abs())
    problem = load_problem(save(linear_model(WEIGHT, BIAS, "Sin"), tmp_path), random_rows(5))
    assert (problem.classifier.gradients, problem.classifier.nondifferentiable) == (
        "stand-in",
        ("Sin",),
    )
    assert_right_logits(problem, np.sin(random_rows(5) @ WEIGHT + BIAS))


def test_a_label_output_is_kept_and_need_not_be_differentiable(tmp_path):
    model = linear_model(WEIGHT, BIAS, "Softmax")
    model.graph.node.append(make_node("ArgMax", ["y"], ["label"], axis=1, keepdims=0))
    model.graph.output.insert(0, onnx.helper.make_tensor_value_info("label", 7, ["N"]))
    problem = load_problem(save(model, tmp_path), random_rows(5))
    outputs = [(o.name, o.datatype, o.row_shape) for o in problem.model.spec.outputs]
    assert outputs == [("label", "INT64", ()), ("y", "FP32", (3,))]
    assert_right_logits(problem, random_rows(5) @ WEIGHT + BIAS)


def test_the_hash_covers_external_weights(tmp_path):
    hashes = set()
    for name, weight in {"first": WEIGHT, "second": WEIGHT * 2}.items():
        path = tmp_path / name / "model.onnx"
        path.parent.mkdir()
        external = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
        onnx.save(linear_model(weight, BIAS), path, **external)
        problem = load_problem(path, random_rows(5))
        assert_right_logits(problem, random_rows(5) @ weight + BIAS)
        hashes.add(problem.model.spec.weights_sha256)
    assert len(hashes) == 2

    (path.parent / "weights").unlink()
    with pytest.raises(GuardError, match="external weights"):
        load_problem(path, random_rows(5))
