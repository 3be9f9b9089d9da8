"""ONNX files as exporters and model caches leave them."""

import numpy as np
import onnx
import pytest
import torch
from onnx.helper import make_node
from torch import nn

from calibration.graph.importing import read_onnx
from calibration.inputs.problem import load_problem
from calibration.models.classifier import Classifier
from guard import GuardError
from support.graphs import (
    exact_margin,
    linear_model,
    make_model,
    random_linear,
    random_rows,
    run_onnx,
    save,
)
from support.measuring import attack

pytestmark = pytest.mark.slow

WEIGHT, BIAS = random_linear(3)
X = random_rows(5)


def assert_exact_margins(model, **options):
    margin = attack(model, X, effort="fast", **options)["margin"]
    np.testing.assert_allclose(margin, exact_margin(WEIGHT, BIAS, X), rtol=2e-3)


def with_external_weights(folder, location="weights"):
    external = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    folder.mkdir()
    onnx.save(linear_model(WEIGHT, BIAS), folder / "model.onnx", **external)
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


@pytest.mark.parametrize("opset", range(8, onnx.defs.onnx_opset_version() + 1))
def test_each_opset(tmp_path, opset):
    model = linear_model(WEIGHT, BIAS, "Softmax", batch=1)
    model.opset_import[0].version = opset
    model.ir_version = onnx.IR_VERSION
    assert_exact_margins(save(model, tmp_path))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = nn.Sequential(
            nn.Upsample(scale_factor=2, mode="bilinear"),
            *(nn.Conv2d(3, 16, 4, 4), nn.GroupNorm(2, 16), nn.SiLU(), nn.Flatten(2)),
        )
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, activation="gelu")
        self.head = nn.Linear(16, 4)

    def forward(self, x):
        return self.head(self.layer(self.patches(x).transpose(1, 2)).mean(1))


@pytest.mark.parametrize(
    "options", [{}, {"opset_version": 23}, {"dynamo": False}], ids=["default", "23", "tracing"]
)
@pytest.mark.filterwarnings("ignore")
def test_torchs_exports_with_a_batch_of_one_give_the_modules_gradients(tmp_path, options):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module, x = Transformer().eval(), torch.rand(5, 3, 4, 4, requires_grad=True)
    torch.onnx.export(module, (x[:1],), tmp_path / "m.onnx", **options)
    assert (tmp_path / "m.onnx.data").exists() == options.get("dynamo", True)
    problem, weights = load_problem(tmp_path / "m.onnx", x), torch.eye(5, 4)
    np.testing.assert_allclose(problem.logits, module(x).detach(), atol=1e-5)
    _, ours = problem.classifier.gradient(x.detach().flatten(1), weights)
    (theirs,) = torch.autograd.grad(module(x), x, weights)
    np.testing.assert_allclose(ours, theirs.flatten(1), atol=1e-5)


def test_a_batch_norm_between_transposes(tmp_path):
    nodes = [
        make_node("Transpose", ["x"], ["a"], perm=[0, 2, 1]),
        make_node("BatchNormalization", ["a", "scale", "bias", "mean", "variance"], ["b"]),
        make_node("Transpose", ["b"], ["c"], perm=[0, 2, 1]),
        make_node("Flatten", ["c"], ["d"]),
        make_node("MatMul", ["d", "w"], ["y"]),
    ]
    values = np.random.default_rng(0).uniform(0.5, 2, (4, 4))
    norm = dict(zip(["scale", "bias", "mean", "variance"], values, strict=True))
    model, x = make_model(nodes, ["N", 3, 4], ["N", 3], w=WEIGHT, **norm), X.reshape(5, 3, 4)
    ours = load_problem(save(model, tmp_path), x).classifier.logits(torch.tensor(X))
    np.testing.assert_allclose(ours, run_onnx(model, x), atol=1e-5)


@pytest.mark.parametrize("links", ["the model", "both, as a cache has them"])
def test_a_model_behind_links_in_a_read_only_folder(tmp_path, links):
    model, snapshot = with_external_weights(tmp_path / "blobs"), tmp_path / "snapshot"
    snapshot.mkdir()
    (snapshot / "linked.onnx").symlink_to(model)
    if links != "the model":
        (snapshot / "weights").symlink_to(model.with_name("weights").rename(model.with_name("f00")))
    for folder in (snapshot, model.parent):
        folder.chmod(0o555)
    assert_exact_margins(snapshot / "linked.onnx")


@pytest.mark.parametrize("location", ["../m/weights", "a/../../m/weights", "..\\m\\weights", None])
def test_weights_outside_the_models_folder_are_refused(tmp_path, location):
    model = with_external_weights(tmp_path / "m", location or str(tmp_path / "m/weights"))
    with pytest.raises(GuardError, match="outside its folder"):
        load_problem(model, X)


def test_weights_that_are_cut_short_are_refused(tmp_path):
    model = with_external_weights(tmp_path / "m")
    model.with_name("weights").write_bytes(b"1234")
    with pytest.raises(GuardError, match="cut short"):
        load_problem(model, X)


def test_a_file_with_any_byte_damaged_is_read_or_refused(tmp_path):
    content, refused = linear_model(WEIGHT, BIAS, "Softmax").SerializeToString(), 0
    for place in range(len(content)):
        damaged = bytearray(content)
        damaged[place] ^= 0x80 if place % 2 else 0x02
        (tmp_path / "m.onnx").write_bytes(damaged)
        try:
            read_onnx(tmp_path / "m.onnx", None, {}).graph.content()
        except GuardError:
            refused += 1
    assert 0 < refused < len(content)


def test_a_doc_string_in_another_encoding_does_no_harm(tmp_path):
    model = linear_model(WEIGHT, BIAS)
    model.graph.node[0].doc_string = "caf?"
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString().replace(b"caf?", b"caf\xe9"))
    assert_exact_margins(tmp_path / "m.onnx")


def test_a_softmax_that_is_written_out_gives_the_same_margins(tmp_path):
    nodes = [
        make_node("Gemm", ["x", "w", "b"], ["z"]),
        make_node("Exp", ["z"], ["e"]),
        make_node("ReduceSum", ["e", "axes"], ["sum"]),
        make_node("Div", ["e", "sum"], ["y"]),
    ]
    model = make_model(nodes, ["N", 12], ["N", 3], w=WEIGHT, b=BIAS, axes=[1])
    assert_exact_margins(save(model, tmp_path))


def test_one_output_is_chosen_and_one_without_rows_must_be_dropped(tmp_path):
    model = linear_model(WEIGHT, BIAS, "Abs")
    model.graph.node.append(make_node("ReduceSum", ["z"], ["total"], keepdims=0))
    model.graph.output.extend(
        onnx.helper.make_tensor_value_info(n, 1, None) for n in ("total", "z")
    )
    with pytest.raises(GuardError, match=r"\['total'\] are no tensors.*--drop-output total$"):
        load_problem(path := save(model, tmp_path), X, output="z")
    flags = {"output": "z", "drop_output": "total"}
    assert_exact_margins(path, **flags)
    assert [each.name for each in load_problem(path, X, **flags).model.spec.outputs] == ["y", "z"]


def test_the_gradients_that_a_row_takes_do_not_grow_with_the_classes(tmp_path, monkeypatch):
    counts, real = {}, Classifier.gradient

    def counted(self, x, *rest):
        counts[self.classes] = counts.get(self.classes, 0) + len(x)
        return real(self, x, *rest)

    monkeypatch.setattr(Classifier, "gradient", counted)
    for classes in (10, 1000):
        weight = np.random.default_rng(0).normal(size=(50, classes))
        attack(save(linear_model(weight, np.zeros(classes)), tmp_path), random_rows(64, 50))
    assert counts[1000] < 1.5 * counts[10]
