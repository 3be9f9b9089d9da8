"""The operators of ai.onnx.ml that have gradients, beside those that are lowered."""

import math

import torch
from torch import Tensor

from calibration.graph.ops.registry import Node, Registry

operators = Registry()

_ORDERS = {"MAX": math.inf, "L1": 1, "L2": 2}


@operators.add("ai.onnx.ml.Imputer")
def imputer(node: Node, x: Tensor) -> Tensor:
    mark = node.get("replaced_value_float", 0.0)
    missing = x.isnan() if math.isnan(mark) else x == mark
    return torch.where(missing, torch.tensor(node.get("imputed_value_floats")), x)


@operators.add("ai.onnx.ml.Normalizer")
def normaliser(node: Node, x: Tensor) -> Tensor:
    order = _ORDERS[node.get("norm", "MAX")]
    size = x.amax(-1, True) if order == math.inf else torch.linalg.vector_norm(x, order, -1, True)
    return x / torch.where(size == 0, 1, size)


@operators.add("ai.onnx.ml.ArrayFeatureExtractor")
def extract_features(_: Node, x: Tensor, indices: Tensor) -> Tensor:
    taken: Tensor = torch.atleast_2d(x)
    return taken.index_select(-1, indices.reshape(-1))
