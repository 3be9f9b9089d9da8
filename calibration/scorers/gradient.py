"""The gradient scorer: the first-order distance to the nearest rival classes, as one ONNX graph.

It is DeepFool's first step (Moosavi-Dezfooli et al., arXiv 1511.04599), except that a feature at a
bound counts only for the way that it can still move. A probe then tries a step that way, as FGSM
does (Goodfellow et al., arXiv 1412.6572), and reads the distance off the gaps that are left.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from calibration.graph.writer import DataType, GraphWriter
from calibration.margins.threats.threat_model import ThreatModel
from calibration.scorers.graph import scorer_graph
from calibration.scorers.link import Link
from guard.bundle.manifest import ModelSpec
from guard.bundle.preprocessing import Preprocessing
from guard.detection.scorers import GAP_WEIGHTS, GAPS, INPUT, LOGITS, MARGIN, MOST_GAPS
from guard.tensors import Array, TensorSpec

_ALONG_ROWS = np.array([1])
_FIRST = np.array([0])
_ZERO, _HALF, _ONE = np.array(0.0), np.array(0.5), np.array(1.0)
_FAR = 1e30
_TINY = np.array(1e-30)  # On each gap, so that a rival without a slope is never 0 / 0.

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

    backward: bytes  # From `backward_graph`.
    spec: ModelSpec
    single_logit: bool
    preprocessing: Preprocessing
    threat: ThreatModel
    eps: float  # It sets how near a bound counts as at it, and the probe's step.

    @property
    def most_rivals(self) -> int:
        return min(MOST_GAPS, self.spec.decision.most_rivals(self.spec.classes))

    def write(self, rivals: int, refinement: Refinement = None, link: Link | None = None) -> bytes:
        return _Writer(self).write(min(rivals, self.most_rivals), refinement, link)


class _RuleGaps:
    """A graph's gaps as the decision rule gives them. Weights are on the model's own logits."""

    def __init__(self, setting: GradientGraphs, source: TensorSpec) -> None:
        rivals, classes = setting.most_rivals, setting.spec.classes
        given = (
            TensorSpec(GAPS, "FP32", (rivals,)),
            TensorSpec(GAP_WEIGHTS, "FP32", (rivals, classes)),
        )
        self.graph = GraphWriter("guard_scorer", [source, *given], TensorSpec(MARGIN, "FP32", ()))
        self._weights = GAP_WEIGHTS
        if setting.single_logit:
            self._weights = self.graph.op("Gather", GAP_WEIGHTS, np.array([1]), axis=2)

    def least(self, count: int) -> Iterator[tuple[str, str]]:
        """Each gap [N, 1] and its weights, from the least up."""
        op = self.graph.op
        for rank in range(count):
            gap = op("Gather", GAPS, np.array([rank]), axis=1)
            yield gap, op("Gather", self._weights, np.array(rank), axis=1)

    def closed_by(self, change: str) -> tuple[str, str]:
        """The gaps [N, rivals], and by how much this change of the logits lowers each."""
        op = self.graph.op
        rise = op("MatMul", self._weights, op("Unsqueeze", change, np.array([2])))
        return GAPS, op("Neg", op("Flatten", rise))


class _LogitGaps:
    """A faster `_RuleGaps` for where the decision scores are the logits, which a graph can rank."""

    def __init__(self, setting: GradientGraphs, source: TensorSpec) -> None:
        self.graph = scorer_graph(setting.spec.classes, source)
        self._setting = setting

    def least(self, count: int) -> Iterator[tuple[str, str]]:
        op = self.graph.op
        top = self.graph.op_with_indices("TopK", LOGITS, np.array([count + 1]))
        classes = np.arange(int(self._setting.single_logit), self._setting.spec.classes)

        def ranked(rank: int) -> tuple[str, str]:
            logit, class_ = (op("Gather", t, np.array([rank]), axis=1) for t in top)
            return logit, op("Cast", op("Equal", class_, classes), to=DataType.FLOAT)

        own = ranked(0)
        for rank in range(1, count + 1):
            gap, weights = (op("Sub", *pair) for pair in zip(own, ranked(rank), strict=True))
            yield gap, weights

    def closed_by(self, change: str) -> tuple[str, str]:
        op = self.graph.op
        if self._setting.single_logit:
            change = op("MatMul", change, np.array([[0.0, 1.0]]))
        ranks = np.array([self._setting.most_rivals + 1])
        top, classes = self.graph.op_with_indices("TopK", LOGITS, ranks)
        change = op("GatherElements", change, classes, axis=1)
        gaps = op("Sub", op("Gather", top, _FIRST, axis=1), top)
        return gaps, op("Sub", change, op("Gather", change, _FIRST, axis=1))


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
        kind = spec.decision.kind
        self._gaps = (_LogitGaps if kind.takes_highest and kind.scores_are_logits else _RuleGaps)(
            setting, source
        )
        self._graph = self._gaps.graph
        self._op = op = self._graph.op

        batch = op("Cast", INPUT, to=DataType.FLOAT)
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
        planes = []
        for gap, weights in self._gaps.least(rivals):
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
        gaps, closed = self._gaps.closed_by(op("Sub", after, before))
        most = self._graph.op_with_indices(
            "TopK", op("Div", closed, op("Add", gaps, _TINY)), np.array([1])
        )[0]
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
            size = op("Cast", op("GreaterOrEqual", size, least), to=DataType.FLOAT)
        length = op("ReduceL2" if self._order == 2 else "ReduceSum", size, _ALONG_ROWS)
        return op("Mul", signs, op("Div", size, length))
