"""The costly margin of a pair of a row and a rival, as one ONNX graph.

It is DeepFool's first step (Moosavi-Dezfooli et al., arXiv 1511.04599), except that a feature at a
bound counts only for the way that it can still move. A probe then tries a step that way, as FGSM
does (Goodfellow et al., arXiv 1412.6572), and reads the distance off the gaps that are left.

The backward pass is part of the graph, so serving needs no torch. A pair with no gradient flags its
row.
"""

import math
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from calibration.graph.writer import DataType
from calibration.margins.threats.threat_model import ThreatModel, spread_features
from calibration.scorers.graph import Rivals, scorer_graph
from calibration.scorers.quantile_map import QuantileMap
from guard.bundle.manifest import ModelSpec
from guard.bundle.preprocessing import Preprocessing
from guard.detection.scorers import ACTIVATION, INPUT, RIVAL, gap_count
from guard.tensors import Array, TensorSpec

_ALONG_ROWS = np.array([1])
_ZERO, _ONE = np.array(0.0), np.array(1.0)
_FAR = 1e30
_TINY = np.array(1e-30)  # On each gap, so that a rival without a slope is never 0 / 0.

# Where the probe lies. One at eps tells a row's side of it best, and one on the linearised boundary
# tells the margin best, whatever its size.
Probe: TypeAlias = Literal["at eps", "on the boundary"] | None


@dataclass(frozen=True)
class GradientGraphs:
    """All that is needed to write a model's graphs of costly margins."""

    backward: bytes  # From `backward_graph`.
    activations: tuple[str, ...]  # The tensors that it reads, and the served model can return.
    spec: ModelSpec
    single_logit: bool
    preprocessing: Preprocessing
    threat: ThreatModel
    eps: float  # It sets how near a bound counts as at it, and the probe's step.

    def write(
        self, probe: Probe, quantile_map: QuantileMap | None = None, reuses: bool = False
    ) -> bytes:
        """The serialised graph that gives a margin for each pair.

        With `reuses`, the graph takes the model's `activations`, and runs no forward pass at the
        row.
        """
        return _Writer(self).write(probe, quantile_map, self.activations if reuses else ())


class _Writer:
    """Writes one graph of costly margins. Its methods take and return the names of tensors."""

    def __init__(self, setting: GradientGraphs) -> None:
        spec, preprocessing, threat = setting.spec, setting.preprocessing, setting.threat
        self._setting = setting
        self._limits = [side.clip(-_FAR, _FAR) for side in threat.limits()]
        self._bounded = threat.is_bounded
        self._scale = None if threat.scale is None else np.array(threat.scale)
        self._order = threat.norm.order
        features = math.prod(preprocessing.row_shape)
        source = TensorSpec(INPUT, spec.input.datatype, spec.input.row_shape)
        self._graph = scorer_graph(source, TensorSpec(RIVAL, "INT64", (1,)))
        self._op = op = self._graph.op

        batch = op("Cast", INPUT, to=DataType.FLOAT)
        batch = op("Mul", batch, preprocessing.broadcast(preprocessing.std))
        self._rows = op("Flatten", op("Add", batch, preprocessing.broadcast(preprocessing.mean)))
        self._l1_features = 1  # How many an L1 change of eps fills, at half the range each.
        self._l1_probed = 1
        # The share of a feature's typical move that it has room for. Up counts as negative.
        rate = features ** (1 / self._order) / setting.eps
        if self._bounded and (threat.feature_bounds or threat.scale):
            rates = np.array(rate) / (1 if self._scale is None else np.fmax(self._scale, 1e-12))
            rooms = op("Sub", self._rows, self._limits[0]), op("Sub", self._limits[1], self._rows)
            down, up = (op("Clip", op("Mul", r, np.asarray(rates)), _ZERO, _ONE) for r in rooms)
            self._down, self._up = down, op("Neg", up)
        elif threat.bounds is not None:
            low, high = threat.bounds
            self._l1_features = min(features, math.ceil(2 * setting.eps / (high - low)))
            self._l1_probed = max(self._l1_features, spread_features(features))
            self._down = op("HardSigmoid", self._rows, alpha=rate, beta=-low * rate)
            self._up = op("Neg", op("HardSigmoid", self._rows, alpha=-rate, beta=high * rate))

    def write(
        self, probe: Probe, quantile_map: QuantileMap | None, activations: tuple[str, ...]
    ) -> bytes:
        op, graph, setting = self._op, self._graph, self._setting
        rule, classes = setting.spec.decision, setting.spec.classes
        rivals = Rivals(graph, rule, classes, gap_count(rule, classes))
        gaps, weights = op("Add", op("Transpose", rivals.gaps), _TINY), rivals.weights()
        weights = op("Transpose", weights, perm=[1, 0, 2])
        if setting.single_logit:
            weights = op("Gather", weights, np.array([1]), axis=2)
        own_weights = op("GatherND", weights, RIVAL, batch_dims=1)
        known = {name: graph.input(ACTIVATION + name, DataType.FLOAT) for name in activations}
        before, gradient = graph.call(setting.backward, self._rows, own_weights, known=known)
        gradient = self._scaled(gradient)
        distance = op("Div", op("GatherElements", gaps, RIVAL, axis=1), self._slope(gradient))

        if probe is not None:
            # Find where the first gap would close, if each fell evenly along the step.
            length = np.array(setting.eps) if probe == "at eps" else distance
            after, _ = graph.call(setting.backward, self._down_by(gradient, length), own_weights)
            change = op("Reshape", op("Sub", before, after), np.array([0, -1, 1]))
            closed = op("Div", op("Flatten", op("MatMul", weights, change)), gaps)
            most, _ = graph.op_with_indices("TopK", closed, np.array([1]))
            # If none fell, the step showed nothing, and the first-order distance stands.
            distance = op("Where", op("Greater", most, _ZERO), op("Div", length, most), distance)
        if quantile_map is not None:
            return graph.finish(quantile_map.write(graph, distance))
        return graph.finish(op("Squeeze", distance, _ALONG_ROWS))

    def _down_by(self, gradient: str, length: str | Array) -> str:
        """The rows after a step of `length` against the gradient, clipped to the bounds."""
        op = self._op
        step = op("Mul", self._direction(gradient), length)
        point = op("Sub", self._rows, self._scaled(step))
        if not self._bounded:
            return point
        if self._limits[0].size == 1:
            return op("Clip", point, *(side.reshape(()) for side in self._limits))
        return op("Min", op("Max", point, self._limits[0]), self._limits[1])

    def _scaled(self, tensor: str) -> str:
        return tensor if self._scale is None else self._op("Mul", tensor, self._scale)

    def _usable(self, gradient: str) -> str:
        """How fast each feature can close the gap."""
        op = self._op
        if not self._bounded:
            return op("Abs", gradient)
        return op("Max", op("Mul", gradient, self._down), op("Mul", gradient, self._up))

    def _steepest(self, usable: str, count: int) -> str:
        return self._graph.op_with_indices("TopK", usable, np.array([count]))[0]

    def _slope(self, gradient: str) -> str:
        """The dual norm [N, 1] of the gradient, without what the bounds rule out."""
        usable = self._usable(gradient)
        if self._order == 1:
            return self._op("ReduceMean", self._steepest(usable, self._l1_features), _ALONG_ROWS)
        return self._op("ReduceL2" if self._order == 2 else "ReduceSum", usable, _ALONG_ROWS)

    def _direction(self, gradient: str) -> str:
        """The direction of steepest ascent, with length 1 in the threat model's norm."""
        op, signs = self._op, self._op("Sign", gradient)
        if self._order == math.inf:
            return signs
        size = self._usable(gradient)
        if self._order == 1:
            least = op("ReduceMin", self._steepest(size, self._l1_probed), _ALONG_ROWS)
            size = op("Cast", op("GreaterOrEqual", size, least), to=DataType.FLOAT)
        length = op("ReduceL2" if self._order == 2 else "ReduceSum", size, _ALONG_ROWS)
        return op("Mul", signs, op("Div", size, length))
