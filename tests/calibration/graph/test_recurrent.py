"""Recurrent layers and fused operators, against torch's own gradients and ONNX Runtime's values."""

import numpy as np
import pytest
import torch
from onnx.helper import make_node
from torch import nn

from calibration.graph.to_torch.interpreter import Interpreter
from calibration.inputs.problem import load_problem
from guard.backends.onnx_runtime import import_onnxruntime
from support.graphs import core_of, make_model, run_onnx

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


class Sequence(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.layer = kind(3, 5, batch_first=True, **options)
        self.head = nn.Linear(10 if options.get("bidirectional") else 5, 4)

    def forward(self, x):
        return self.head(self.layer(x)[0][:, -1])


class Fusable(nn.Module):
    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(
            nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 2), nn.Flatten(2)
        )
        self.wide = nn.Sequential(nn.Linear(9, 9), nn.GELU())
        self.norm = nn.LayerNorm(9)
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(144, 8), nn.ReLU(), nn.Linear(8, 4))

    def forward(self, x):
        x = self.image(x)
        return self.head(nn.functional.silu(self.norm(x + self.wide(x))))


def exported(make, row, path):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module, x = make().eval(), torch.rand(5, *row, requires_grad=True)
    axes = {"input_names": ["x"], "dynamic_axes": {"x": [0]}}
    torch.onnx.export(module, (x[:2],), path, dynamo=False, **axes)
    return module, x


def assert_torchs_gradients(path, module, x):
    classifier, weights = load_problem(path, x).classifier, torch.eye(5, 4)
    assert (classifier.gradients, classifier.nondifferentiable) == ("exact", ())
    _, ours = classifier.gradient(x.detach().flatten(1), weights)
    (theirs,) = torch.autograd.grad(module(x), x, weights)
    np.testing.assert_allclose(ours, theirs.flatten(1), atol=1e-5)


@pytest.mark.parametrize(
    "options", [{}, {"num_layers": 2, "bidirectional": True}, {"bias": False}], ids=str
)
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_models_gradients_are_torchs(tmp_path, kind, options):
    module, x = exported(lambda: Sequence(kind, **options), (7, 3), tmp_path / "m.onnx")
    assert_torchs_gradients(tmp_path / "m.onnx", module, x)


@pytest.mark.parametrize("level", ["ORT_ENABLE_EXTENDED", "ORT_ENABLE_ALL"])
def test_so_are_those_of_a_model_that_the_optimiser_saved(tmp_path, level):
    module, x = exported(Fusable, (3, 6, 6), tmp_path / "plain.onnx")
    runtime = import_onnxruntime()
    options = runtime.SessionOptions()
    options.graph_optimization_level = getattr(runtime.GraphOptimizationLevel, level)
    options.optimized_model_filepath = str(tmp_path / "m.onnx")
    runtime.InferenceSession(tmp_path / "plain.onnx", options)
    assert b"FusedGemm" in (tmp_path / "m.onnx").read_bytes()
    assert_torchs_gradients(tmp_path / "m.onnx", module, x)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("operator", "gates", "attributes"),
    [
        ("LSTM", 4, {}),
        ("LSTM", 4, {"clip": 0.7, "input_forget": 1}),
        (
            "LSTM",
            4,
            {
                "activations": ["HardSigmoid", "Softsign", "Relu"],
                "activation_alpha": [0.3],
                "activation_beta": [0.5],
            },
        ),
        ("GRU", 3, {"linear_before_reset": 0, "clip": 0.7}),
        ("GRU", 3, {"linear_before_reset": 1}),
        ("RNN", 1, {"activations": ["Relu"]}),
    ],
)
def test_every_form_gives_onnx_runtimes_values(operator, gates, attributes, direction):
    """With uneven lengths, a first state, and for an LSTM peepholes."""
    rng, ways = np.random.default_rng(0), 1 + (direction == "bidirectional")
    shapes = {"w": (gates * 5, 3), "r": (gates * 5, 5), "b": (gates * 10,), "h": (2, 5)}
    shapes |= {"c": (2, 5), "p": (15,)} if operator == "LSTM" else {}
    weights = {name: rng.normal(0, 0.5, (ways, *shape)) for name, shape in shapes.items()}
    inputs = ["x", *list(shapes)[:3], "lengths", *list(shapes)[3:]]
    given = {
        name: each * ways if isinstance(each, list) else each for name, each in attributes.items()
    }
    node = make_node(operator, inputs, ["y"], hidden_size=5, direction=direction, **given)
    x = np.float32(rng.normal(size=(6, 2, 3)))
    model = make_model([node], x.shape, None, lengths=np.int32([6, 4]), **weights)
    ours = Interpreter(core_of(model))(torch.tensor(x))
    np.testing.assert_allclose(ours, run_onnx(model, x), atol=1e-5)
