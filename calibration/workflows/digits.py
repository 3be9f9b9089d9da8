"""The demo's model: a small network, adversarially trained on scikit-learn's digits.

The data is UCI's Optical Recognition of Handwritten Digits (Alpaydin and Kaynak), of
which scikit-learn ships a copy. Training is PGD (Madry et al., arXiv 1706.06083).
"""

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import Tensor
from torch.nn import functional

from calibration.graph.writer import GraphWriter
from calibration.inputs.problem import load_problem
from calibration.margins.threats.threat_model import ThreatModel
from calibration.running.measure import measure_by_attack
from calibration.running.work import working
from guard.tensors import Array, TensorSpec

BOUNDS = (0.0, 1.0)

_WIDTHS = (64, 128, 64, 10)
_EPOCHS = 60
_BATCH_ROWS = 64
_PGD_STEPS = 5


@dataclass(frozen=True)
class Digits:
    """Three disjoint pairs (x, y). Each x is [rows, 64], in [0, 1]."""

    train: tuple[Array, Array]
    calibrate: tuple[Array, Array]
    live: tuple[Array, Array]


def split_digits(rng: np.random.Generator) -> Digits:
    x, y = load_digits(return_X_y=True)
    parts = np.split(rng.permutation(len(x)), [600, 1400])
    return Digits(*(((x[rows] / 16).astype(np.float32), y[rows]) for rows in parts))


def train(x: Array, y: Array, eps: float, rng: np.random.Generator, path: Path) -> None:
    """Train against Linf changes of `eps`, and write the network to `path` as ONNX."""
    weights = [
        torch.tensor(rng.normal(0, (2 / m) ** 0.5, (m, n)), dtype=torch.float32, requires_grad=True)
        for m, n in pairwise(_WIDTHS)
    ]
    biases = [torch.zeros(n, requires_grad=True) for n in _WIDTHS[1:]]

    def loss(rows: Tensor, labels: Tensor) -> Tensor:
        for layer, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
            rows = (rows.relu() if layer else rows) @ weight + bias
        return functional.cross_entropy(rows, labels)

    optimiser = torch.optim.Adam([*weights, *biases], 3e-3)
    for _ in range(_EPOCHS):
        for index in np.array_split(rng.permutation(len(x)), len(x) // _BATCH_ROWS):
            clean, labels = torch.tensor(x[index]), torch.tensor(y[index])
            worst = clean
            for _ in range(_PGD_STEPS):
                worst = worst.detach().requires_grad_()
                (gradient,) = torch.autograd.grad(loss(worst, labels), worst)
                worst = (worst + eps / 2 * gradient.sign()).clamp(clean - eps, clean + eps)
                worst = worst.clamp(*BOUNDS)
            optimiser.zero_grad()
            loss(worst.detach(), labels).backward()
            optimiser.step()
    path.write_bytes(_to_onnx(weights, biases))


def nearest_examples(model: Path, x: Array) -> tuple[Array, Array]:
    """Each row's Linf margin, and the adversarial example at that distance."""
    with working(load_problem(model, x, bounds=BOUNDS)) as work:
        found = measure_by_attack(work, ThreatModel("linf", BOUNDS), "standard", keep_examples=True)
        return found.bounds.margin, found.table(work.problem)["example"][:]


def _to_onnx(weights: list[Tensor], biases: list[Tensor]) -> bytes:
    pixels = TensorSpec("pixels", "FP32", _WIDTHS[:1])
    graph = GraphWriter("digits", [pixels], TensorSpec("logits", "FP32", _WIDTHS[-1:]))
    rows = pixels.name
    for layer, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
        rows = graph.op("Relu", rows) if layer else rows
        rows = graph.op("Gemm", rows, weight.detach().numpy(), bias.detach().numpy())
    return graph.finish(rows)
