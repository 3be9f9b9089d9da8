"""The operators of ai.onnx.ml that have gradients. scikit-learn's pipelines are made of them."""

import math

import torch
from torch import Tensor

from calibration.graph.ops.registry import Node, Registry

operators = Registry()

_ORDERS = {"MAX": math.inf, "L1": 1, "L2": 2}
_ZERO = 1e-7  # SOFTMAX_ZERO gives no share to a score this small.


@operators.add("ai.onnx.ml.Scaler")
def scaler(node: Node, x: Tensor) -> Tensor:
    return (x - torch.tensor(node.get("offset", 0.0))) * torch.tensor(node.get("scale", 1.0))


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


@operators.add("ai.onnx.ml.LinearClassifier")
def linear_classifier(node: Node, x: Tensor) -> tuple[Tensor, Tensor]:
    """Its first output, the label, is on no path to the logits."""
    weight = torch.tensor(node.get("coefficients")).reshape(-1, x.shape[-1])
    scores = x @ weight.T + torch.tensor(node.get("intercepts", 0.0))
    transform = node.get("post_transform", "NONE")
    if transform == "PROBIT":
        raise NotImplementedError("LinearClassifier with PROBIT")
    if transform == "LOGISTIC":
        scores = scores.sigmoid()
    if len(weight) == 1 and len(node.get("classlabels_ints", node.get("classlabels_strings"))) == 2:
        scores = torch.cat([1 - scores, scores], -1)  # ONNX Runtime takes no softmax of these.
    elif transform == "SOFTMAX":
        scores = scores.softmax(-1)
    elif transform == "SOFTMAX_ZERO":
        scores = scores.where(scores.abs() > _ZERO, -math.inf).softmax(-1)
    return scores.argmax(-1), scores
