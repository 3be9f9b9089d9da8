"""The gradient scorer: the first-order distance to the nearest rival classes, as one ONNX graph.

It is DeepFool's first step (Moosavi-Dezfooli et al., arXiv 1511.04599), except that a feature at a
bound counts only for the way that it can still move. A probe then tries a step that way, as FGSM
does (Goodfellow et al., arXiv 1412.6572), and reads the distance off the gaps that are left.
"""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import onnx
from onnx import TensorProto

from calibration.margins.threats.threat_model import ThreatModel
from calibration.scorers.graph import scorer_graph
from calibration.scorers.link import Link
from guard.bundle.manifest import ModelSpec
from guard.bundle.preprocessing import Preprocessing
from guard.detection.scorers import INPUT, LOGITS, MODEL_LOGITS
from guard.tensors import Array, TensorSpec

_ALONG_ROWS = np.array([1])
_FIRST = np.array([0])
_ZERO, _HALF, _ONE = np.array(0.0), np.array(0.5), np.array(1.0)
_FAR = 1e30
_TINY = np.array(1e-30)  # On each gap, so that a rival without a slope is never 0 / 0.
_PROBED_RIVALS = 9

# What follows the gradients at the row. `halfway` averages the slope with the one halfway to the
# nearest plane. `probe` runs the model a step of eps toward that plane.
Refinement: TypeAlias = Literal["halfway", "probe"] | None


class _Plane(NamedTuple):
    """A rival's linearised boundary. Each is a tensor's name, with one row for each row."""

    distance: str
    gap: str
    weights: str
    gradient: str


@dataclass(frozen=True)
class GradientGraphs:
    """What a model's gradient scorers are written from."""

    backward: onnx.ModelProto  # From `backward_graph`.
    spec: ModelSpec
    single_logit: bool
    preprocessing: Preprocessing
    threat: ThreatModel
    eps: float  # It sets how near a bound counts as at it, and the probe's step.

    @property
    def most_rivals(self) -> int:
        rule = self.spec.decision
        targets = Counter(source for source, _ in rule.flips).values()
        return max(targets, default=rule.width(self.spec.classes) - 1)

    def write(self, rivals: int, refinement: Refinement = None, link: Link | None = None) -> bytes:
        return _Writer(self).write(min(rivals, self.most_rivals), refinement, link)


class _Writer:
    def __init__(self, setting: GradientGraphs) -> None:
        spec, preprocessing, threat = setting.spec, setting.preprocessing, setting.threat
        self._setting = setting
        self._limits = [side.clip(-_FAR, _FAR) for side in threat.limits()]
        self._bounded = threat.is_bounded
        self._scale = None if threat.scale is None else np.array(threat.scale)
        self._order = threat.norm.order
        features = math.prod(preprocessing.row_shape)
        source = TensorSpec(INPUT, spec.input.datatype, spec.input.row_shape)
        raw = (
            [TensorSpec(MODEL_LOGITS, "FP32", (spec.classes,))] if spec.decision.multi_label else []
        )
        self._graph = scorer_graph(spec.decision.width(spec.classes), source, *raw)
        self._op = op = self._graph.op

        batch = op("Cast", INPUT, to=TensorProto.FLOAT)
        batch = op("Mul", batch, preprocessing.broadcast(preprocessing.std))
        self._rows = op("Flatten", op("Add", batch, preprocessing.broadcast(preprocessing.mean)))
        self._l1_features = 1  # How many an L1 change of eps fills, at half the range each.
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
            self._down = op("HardSigmoid", self._rows, alpha=rate, beta=-low * rate)
            self._up = op("Neg", op("HardSigmoid", self._rows, alpha=-rate, beta=high * rate))

    def write(self, rivals: int, refinement: Refinement, link: Link | None) -> bytes:
        op = self._op
        top = self._graph.op_with_indices("TopK", LOGITS, np.array([rivals + 1]))

        spec = self._setting.spec
        first = int(self._setting.single_logit and not spec.decision.cutoffs)
        classes = np.arange(first, spec.decision.width(spec.classes))

        def ranked(rank: int) -> tuple[str, str]:
            logit, class_ = (op("Gather", t, np.array([rank]), axis=1) for t in top)
            chosen = op("Equal", class_, classes)
            return logit, op("Cast", chosen, to=TensorProto.FLOAT)

        own, planes = ranked(0), []
        for rank in range(1, rivals + 1):
            gap, weights = (op("Sub", *pair) for pair in zip(own, ranked(rank), strict=True))
            weights = self._on_logits(weights)
            gap, gradient = op("Add", gap, _TINY), self._gradient(self._rows, weights)
            planes.append(_Plane(op("Div", gap, self._slope(gradient)), gap, weights, gradient))
        if refinement is None:
            distance = op("Min", *(plane.distance for plane in planes))
        elif refinement == "halfway":
            distance = self._halfway(self._nearest(planes))
        else:
            distance = self._probe(self._nearest(planes))
        if link is not None:
            return self._graph.finish(link.write(self._graph, distance))
        return self._graph.finish(op("Squeeze", distance, _ALONG_ROWS))

    def _on_logits(self, weights: str) -> str:
        """Weights on the decision rule's decision scores, as weights on the model's own logits."""
        op, spec = self._op, self._setting.spec
        if not spec.decision.cutoffs:
            return weights
        matrix, _ = spec.decision.affine(spec.classes)
        weights = op("MatMul", weights, matrix[int(self._setting.single_logit) :].T)
        return self._oriented(weights) if spec.decision.multi_label else weights

    def _on_standing(self, change: str) -> str:
        """A change of the model's own logits, as a change of the decision scores."""
        spec, single_logit = self._setting.spec, self._setting.single_logit
        if not spec.decision.cutoffs and not single_logit:
            return change
        change = self._oriented(change) if spec.decision.multi_label else change
        return self._op(
            "MatMul", change, spec.decision.affine(spec.classes)[0][int(single_logit) :]
        )

    def _oriented(self, tensor: str) -> str:
        """Negated for each label that is on."""
        spec = self._setting.spec
        offset = spec.decision.affine(spec.classes)[1]
        return self._op(
            "Mul", tensor, self._op("Sign", self._op("Sub", -offset[:, 1:], MODEL_LOGITS))
        )

    def _nearest(self, planes: list[_Plane]) -> _Plane:
        op, nearest = self._op, planes[0]
        for plane in planes[1:]:
            nearer = op("Less", plane.distance, nearest.distance)
            nearest = _Plane(*(op("Where", nearer, *p) for p in zip(plane, nearest, strict=True)))
        return nearest

    def _toward(self, plane: _Plane, length: str | Array) -> str:
        op = self._op
        step = op("Mul", self._direction(plane.gradient), length)
        point = op("Sub", self._rows, self._scaled(step))
        if not self._bounded:
            return point
        return op("Min", op("Max", point, self._limits[0]), self._limits[1])

    def _halfway(self, nearest: _Plane) -> str:
        op = self._op
        point = self._toward(nearest, op("Mul", nearest.distance, _HALF))
        total = op("Add", nearest.gradient, self._gradient(point, nearest.weights))
        return op("Div", nearest.gap, op("Mul", self._slope(total), _HALF))

    def _probe(self, nearest: _Plane) -> str:
        """Where the first gap would close, if each fell evenly along the step.

        If none fell, the step showed nothing, and the first-order distance stands.
        """
        op, setting = self._op, self._setting
        eps = np.array(setting.eps)
        before, after = (
            op("Flatten", self._graph.call(setting.backward, rows, nearest.weights)[0])
            for rows in (self._rows, self._toward(nearest, eps))
        )
        ranks = np.array([min(_PROBED_RIVALS, setting.most_rivals) + 1])
        top, classes = self._graph.op_with_indices("TopK", LOGITS, ranks)
        change = op("GatherElements", self._on_standing(op("Sub", after, before)), classes, axis=1)
        gaps = op("Add", op("Sub", op("Gather", top, _FIRST, axis=1), top), _TINY)
        closed = op("Sub", change, op("Gather", change, _FIRST, axis=1))
        most = self._graph.op_with_indices("TopK", op("Div", closed, gaps), np.array([1]))[0]
        return op("Where", op("Greater", most, _ZERO), op("Div", eps, most), nearest.distance)

    def _gradient(self, rows: str, weights: str) -> str:
        return self._scaled(self._graph.call(self._setting.backward, rows, weights)[1])

    def _scaled(self, tensor: str) -> str:
        return tensor if self._scale is None else self._op("Mul", tensor, self._scale)

    def _usable(self, gradient: str) -> str:
        """How fast each feature can close the gap."""
        op = self._op
        if not self._bounded:
            return op("Abs", gradient)
        return op("Max", op("Mul", gradient, self._down), op("Mul", gradient, self._up))

    def _steepest(self, usable: str) -> str:
        return self._graph.op_with_indices("TopK", usable, np.array([self._l1_features]))[0]

    def _slope(self, gradient: str) -> str:
        """[N, 1]: the dual norm."""
        usable = self._usable(gradient)
        if self._order == 1:
            return self._op("ReduceMean", self._steepest(usable), _ALONG_ROWS)
        return self._op("ReduceL2" if self._order == 2 else "ReduceSum", usable, _ALONG_ROWS)

    def _direction(self, gradient: str) -> str:
        """The steepest way up, of length 1."""
        op, signs = self._op, self._op("Sign", gradient)
        if self._order == math.inf:
            return signs
        size = self._usable(gradient)
        if self._order == 1:
            least = op("ReduceMin", self._steepest(size), _ALONG_ROWS)
            size = op("Cast", op("GreaterOrEqual", size, least), to=TensorProto.FLOAT)
        length = op("ReduceL2" if self._order == 2 else "ReduceSum", size, _ALONG_ROWS)
        return op("Mul", signs, op("Div", size, length))
