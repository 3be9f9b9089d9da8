"""Small ReLU networks on a grid of numbers, and their margins by mixed-integer programming."""

from dataclasses import dataclass

import numpy as np
from onnx.helper import make_node
from scipy.optimize import Bounds, LinearConstraint, milp

from calibration.graph.to_layers.reading import read_network
from calibration.inputs.problem import load_problem
from calibration.models.gradients import backward_graph
from guard.verification.gradient_attack import GradientAttack
from guard.verification.networks.network import Network
from guard.verification.networks.prover import NetworkProver
from support.graphs import make_model


class Verifier:
    """Proofs and examples for the rows of some data, by way of the stored form."""

    def __init__(self, model, data, norm="linf", **options):
        self.problem = load_problem(model, data, **options)
        self.batch = self.problem.batch(slice(None))
        self._setting = (self.problem.model.spec, self.problem.preprocessing, norm)
        network = Network.from_arrays(read_network(self.problem.imported).arrays())
        self.prover = NetworkProver(network, *self._setting)

    def proves(self, eps):
        """`eps` is one for all rows, or one for each."""
        decisions = self.problem.prediction
        rows = zip(self.batch, decisions, np.broadcast_to(eps, len(self.batch)), strict=True)
        return np.array([self.prover.proves(x[None], d[None], e)[0] for x, d, e in rows])

    def steps(self, logits=None):
        backward = backward_graph(self.problem.imported, self.problem.classifier)
        return GradientAttack(backward, logits or self.problem.model.logits, *self._setting)


@dataclass(frozen=True)
class Residual:
    """`(h + relu(h @ second + bias)) @ last` for `h = relu(x @ first + bias)`, on x in [0, 1].

    All are multiples of a quarter, so on such rows many ReLUs are at their kink and classes tie.
    """

    first: np.ndarray
    second: np.ndarray
    last: np.ndarray
    biases: np.ndarray

    @classmethod
    def random(cls, rng, features, width, classes):
        shapes = (features, width), (width, width), (width, classes), (2, width)
        return cls(*(rng.integers(-4, 5, shape) / 4 for shape in shapes))

    def model(self, batch="N"):
        nodes = [
            make_node("Gemm", ["x", "first", "b0"], ["z0"]),
            make_node("Relu", ["z0"], ["h0"]),
            make_node("Gemm", ["h0", "second", "b1"], ["z1"]),
            make_node("Relu", ["z1"], ["h1"]),
            make_node("Add", ["h0", "h1"], ["h"]),
            make_node("MatMul", ["h", "last"], ["y"]),
        ]
        weights = {"first": self.first, "second": self.second, "last": self.last}
        shapes = [batch, len(self.first)], [batch, self.last.shape[1]]
        return make_model(nodes, *shapes, b0=self.biases[0], b1=self.biases[1], **weights)

    def distance(self, x, scale, norm, weights, levels):
        """From x to the nearest point where `weights @ logits >= levels`, in Linf or L1."""
        features, width = self.first.shape
        sizes = [features, features, 1, 2 * width, 2 * width]
        point, size, length, hidden, on = np.split(np.eye(sum(sizes)), np.cumsum(sizes)[:-1])
        before = np.vstack([self.first.T @ point, self.second.T @ hidden[:width]])
        bias, big = self.biases.ravel(), (features + 1) * width + 1
        logits = self.last.T @ (hidden[:width] + hidden[width:])
        constraints = [
            LinearConstraint(point + scale[:, None] * size, lb=x),
            LinearConstraint(point - scale[:, None] * size, ub=x),
            LinearConstraint(length - (size if norm == "linf" else size.sum(0)), lb=0),
            LinearConstraint(hidden - before, lb=bias),
            LinearConstraint(hidden - before + big * on, ub=bias + big),
            LinearConstraint(hidden - big * on, ub=0),
            LinearConstraint(np.atleast_2d(weights) @ logits, lb=levels),
        ]
        most = np.where(point.any(0) | on.any(0), 1, np.inf)
        found = milp(
            length[0],
            constraints=constraints,
            integrality=on.any(0),
            bounds=Bounds(0, most),
            options={"mip_rel_gap": 0},
        )
        assert found.status in (0, 2), found.message
        return found.fun if found.success else np.inf
