"""Quantised networks, as ONNX Runtime's own tools write them, against the float network."""

import numpy as np
import pytest
import torch
from onnxruntime import quantization
from torch import nn

from calibration.inputs.problem import load_problem
from calibration.models.gradients import torch_engine
from support.graphs import run_onnx
from support.measuring import attack

pytestmark = pytest.mark.slow

X = np.random.default_rng(0).uniform(size=(12, 2, 6, 6)).astype(np.float32)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(2, 4, 3, padding=1), nn.Conv2d(4, 4, 1)
        self.last = nn.Linear(32, 4, bias=True)

    def forward(self, x):
        x = nn.functional.leaky_relu(self.first(4 * x - 2), 0.1)
        gate = nn.functional.adaptive_avg_pool2d(x, 1).sigmoid()
        x = torch.cat([x * gate, x + self.second(x)], 1)
        return self.last(nn.functional.avg_pool2d(x, 3).flatten(1)).softmax(1)


class Batches(quantization.CalibrationDataReader):
    def __init__(self):
        self.left = [{"x": X}]

    def get_next(self):
        return self.left.pop() if self.left else None


@pytest.mark.parametrize("form", ["QOperator", "QDQ", "dynamic"])
@pytest.mark.filterwarnings("ignore")
def test_margins_are_confirmed_and_near_the_float_networks(tmp_path, form):
    plain, quantised = tmp_path / "plain.onnx", tmp_path / "quantised.onnx"
    with torch.random.fork_rng():
        torch.manual_seed(0)
        options = {"input_names": ["x"], "dynamic_axes": {"x": [0]}, "opset_version": 17}
        torch.onnx.export(Network(), (torch.tensor(X),), plain, dynamo=False, **options)
    # With weights of 8 full bits, some processors saturate their sums.
    narrow = {"weight_type": quantization.QuantType.QUInt8, "reduce_range": True}
    if form == "dynamic":
        quantization.quantize_dynamic(plain, quantised, **narrow)
    else:
        quantization.quantize_static(
            *(plain, quantised, Batches(), quantization.QuantFormat[form]),
            **{"activation_type": quantization.QuantType.QUInt8, "per_channel": True, **narrow},
        )
    problem = load_problem(quantised, X)
    assert problem.classifier.gradients == "stand-in"
    assert problem.model.spec.fixed_batch == (1 if form == "dynamic" else None)
    surrogate, _ = torch_engine(problem.imported, has_black_boxes=True)
    ours = surrogate.logits(torch.tensor(problem.rows(slice(None))))
    np.testing.assert_allclose(ours, problem.logits, atol=0.02 * np.ptp(problem.logits))

    found, smooth = (attack(model, X, bounds=(0, 1)) for model in (quantised, plain))
    before, after = (run_onnx(quantised, x, True).argmax(1) for x in (X, found["example"]))
    assert np.all(before != after)
    assert np.median(found["margin"] / smooth["margin"]) == pytest.approx(1, abs=0.15)
