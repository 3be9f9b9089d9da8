"""auto_LiRPA's CROWN on one thread. It runs in an environment of its own, with Python 3.10.

Usage: python benchmarks/on_auto_lirpa.py MODEL BOXES

BOXES is an .npz of `low`, `high` and `prediction`. Prints each row's least gap, and the CPU time.
"""

import json
import sys
import time

import numpy as np
import onnx
import torch
from auto_LiRPA import BoundedModule, BoundedTensor, PerturbationLpNorm
from onnx import helper, numpy_helper
from torch import Tensor, nn

BATCH_ROWS = 10


class Graph(nn.Module):
    def __init__(self, graph: onnx.GraphProto) -> None:
        super().__init__()
        stored = {
            each.name: torch.tensor(numpy_helper.to_array(each)) for each in graph.initializer
        }
        self._input = graph.input[0].name
        self._wires = [([n for n in e.input if n not in stored], e.output[0]) for e in graph.node]
        self.layers = nn.ModuleList(layer(node, stored) for node in graph.node)

    def forward(self, x: Tensor) -> Tensor:
        values = {self._input: x}
        for module, ((first, *added), result) in zip(self.layers, self._wires, strict=True):
            x = values[result] = (
                values[first] + values[added[0]] if added else module(values[first])
            )
        return x


def layer(node: onnx.NodeProto, stored: dict[str, Tensor]) -> nn.Module:
    if node.op_type not in ("Conv", "Gemm"):
        return {"Relu": nn.ReLU(), "Flatten": nn.Flatten(), "Add": nn.Identity()}[node.op_type]
    given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    weight, bias = (stored[name] for name in node.input[1:])
    module: nn.Module
    if node.op_type == "Conv":
        outputs, inputs, *kernel = weight.shape
        module = nn.Conv2d(inputs, outputs, kernel[0], given["strides"][0], given["pads"][0])
    else:
        weight = weight if given.get("transB") else weight.T
        module = nn.Linear(weight.shape[1], weight.shape[0])
    module.load_state_dict({"weight": weight, "bias": bias})
    return module


def main() -> None:
    boxes = np.load(sys.argv[2])
    lows, highs, predictions = (torch.tensor(boxes[n]) for n in ("low", "high", "prediction"))
    model = BoundedModule(Graph(onnx.load(sys.argv[1]).graph).eval(), lows[:1])
    eye = torch.eye(10)

    def least_gaps(rows: slice) -> list[float]:
        low, high = lows[rows], highs[rows]
        x = BoundedTensor((low + high) / 2, PerturbationLpNorm(x_L=low, x_U=high))
        gaps = torch.stack([eye[own] - eye[eye[own] == 0] for own in predictions[rows]])
        lower, _ = model.compute_bounds((x,), C=gaps, method="CROWN", bound_upper=False)
        least: list[float] = lower.min(1).values.tolist()
        return least

    least_gaps(slice(1))  # To warm up.
    start = time.process_time()
    parts = [least_gaps(slice(n, n + BATCH_ROWS)) for n in range(0, len(lows), BATCH_ROWS)]
    print(json.dumps([[gap for part in parts for gap in part], time.process_time() - start]))


if __name__ == "__main__":
    torch.set_num_threads(1)
    with torch.no_grad():
        main()
