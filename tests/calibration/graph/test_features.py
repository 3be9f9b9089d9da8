import json

import numpy as np
import pytest
from onnx.helper import make_node

from calibration.graph.features import find_features, find_last_layer
from calibration.inputs.problem import load_problem
from calibration.scorers.runner import ScorerRunner
from guard import GuardError
from support.graphs import linear_model, make_model, random_linear, random_rows, relu_model, save
from support.measuring import images
from support.outside import shared


def features(model, x, choice="auto", layers=False):
    """The tensor's name, and its values."""
    problem = load_problem(model, x)
    batch = problem.batch(slice(None))
    found = find_features(problem.model, choice, find_last_layer(problem.model), batch, layers)
    return found and (found.tensor, ScorerRunner(problem).logits_and_features(batch, found)[1])


def test_they_are_what_the_last_layer_receives_behind_a_bias_and_a_softmax(tmp_path):
    nodes = [
        make_node("Tanh", ["x"], ["inner"]),
        make_node("MatMul", ["inner", "w"], ["a"]),
        make_node("Add", ["b", "a"], ["z"]),
        make_node("Softmax", ["z"], ["y"]),
    ]
    (weight, bias), x = random_linear(3), random_rows(5)
    model = save(make_model(nodes, [1, 12], [1, 3], dtype=np.float64, w=weight, b=bias), tmp_path)
    name, values = features(model, x)
    assert (name, values.dtype) == ("inner", np.float32)
    np.testing.assert_allclose(values, np.tanh(x), atol=1e-6)
    assert features(model, x, "none") is None


def test_a_linear_model_has_none(tmp_path):
    assert features(save(linear_model(*random_linear(3)), tmp_path), random_rows(5)) is None


@pytest.mark.parametrize(
    ("name", "width"),
    [
        ("resnet_2b", 100),
        ("cifar10_resnet20_standard", 64),
        ("cifar10_vit_pgd_2_3_16", 48),
        ("mnist_lenet5_pgd_eps0.3", 200),
        ("mnist_relu_9_200", 200),
        ("mnist_keras_10x2", 10),
    ],
)
def test_real_models(name, width):
    x = images("mnist" if name.startswith("mnist") else "cifar10", slice(9))
    assert features(shared(f"models/{name}.onnx"), x)[1].shape == (9, width)


@pytest.mark.parametrize(
    ("name", "width"),
    [
        ("resnet_2b", 100 + 8 + 3 * 16),
        ("cifar10_vit_pgd_2_3_16", 48 + 2 * (3 + 96)),  # Two blocks, of 3 heads and 96 units.
        ("mnist_relu_9_200", 8 * 200),
    ],
)
def test_earlier_layers_are_found_in_convolutional_networks_transformers_and_dense_ones(
    name, width
):
    x = images("mnist" if name.startswith("mnist") else "cifar10", slice(9))
    assert features(shared(f"models/{name}.onnx"), x, layers=True)[1].shape == (9, width)


@pytest.mark.parametrize(("opset", "batch"), [(9, 1), (18, "N")])
def test_a_convolutions_input_gives_its_channel_means(tmp_path, opset, batch):
    nodes = [
        make_node("Relu", ["x"], ["a"]),
        make_node("Conv", ["a", "k"], ["b"]),
        make_node("Flatten", ["b"], ["h"]),
        make_node("MatMul", ["h", "w"], ["y"]),
    ]
    constants = {"k": np.ones((12, 2, 5, 5)), "w": random_linear(3)[0]}
    model = save(make_model(nodes, [batch, 2, 5, 5], [batch, 3], opset, **constants), tmp_path)
    x = random_rows(6, 50).reshape(6, 2, 5, 5)
    found = features(model, x, layers=True)[1]
    np.testing.assert_allclose(found[:, 12:], x.clip(0).mean(axis=(2, 3)), rtol=1e-5)


@pytest.mark.parametrize(
    ("choice", "cause"),
    [("h7", "no such tensor"), ("w0", "no such tensor"), ("h1", "9,000 values")],
)
def test_a_tensor_that_will_not_do_is_refused_with_one_that_will(tmp_path, choice, cause):
    with pytest.raises(GuardError, match=f"{cause}.*such as 'h2'"):
        features(save(relu_model((12, 9000, 8, 3)), tmp_path), random_rows(5), choice)


def test_the_bundle_names_the_tensor_that_it_reads(cascade):
    assert json.loads((cascade / "manifest.json").read_text())["features_tensor"] == "h2"
