"""The pseudo-margin's network, in torch to be trained and as ONNX to be served.

To first order, the distance to a rival is its logit gap over the dual norm of that gap's gradient.
One layer down the gradient is known: it is the difference `v` of two rows of the last layer's
weights, times the last Relu's mask. Each layer below multiplies it by weights and by a mask of its
own, so the head has that form too, and predicts the slope as `sum(|A v| * gate)`. A small network
gives the gate, from the features. The score is the least distance, which is zero at a tie.
"""

import math
from typing import NamedTuple, Self

import numpy as np
import torch
from sklearn.utils.extmath import randomized_svd
from torch import Tensor
from torch.nn import functional

from calibration.graph.features import mask_slope
from calibration.graph.writer import DataType, GraphWriter
from calibration.scorers.geometry import Geometry
from calibration.scorers.graph import Rivals, scorer_graph
from calibration.scorers.quantile_map import QuantileMap
from guard.detection.scorers import FEATURES
from guard.tensors import Array

_RANK = 64  # Of A, and the gate's hidden units.
_MOST_INPUTS, _COMPONENTS = 768, 128  # A wider input is reduced to its principal components.
# With many classes most pairs are never seen, so a part of the slope is the same for all.
_MANY_CLASSES, _CONSTANT_UNITS = 32, 32
_FIRST_WEIGHTS = 0.3
_LEAST_SPREAD = 0.1  # Of the mean one. A unit that is seldom on would otherwise be blown up.
_SLOPES_SEEN = (0.001, 0.999)
_PAST_SEEN = 2  # However strange the evidence, no slope is further than this from those seen.


class HeadInputs(NamedTuple):
    """What a head reads of some rows, as torch tensors."""

    gaps: Tensor  # [N, rivals], from the least up.
    directions: Tensor  # [N, rivals, directions]: each gap's weights in the `Geometry`'s basis.
    scores: Tensor  # [N, decision scores]
    features: Tensor  # [N, features], with no columns where there are none.

    @classmethod
    def of(cls, geometry: Geometry, logits: Tensor, features: Tensor) -> Self:
        """A head's inputs from logits [N, classes]. Gradients flow through gaps and features."""
        plain = logits.detach().numpy()
        gaps, weights = map(torch.from_numpy, geometry.rule.nearest_gaps(plain, geometry.rivals))
        gaps = gaps + (weights @ (logits - logits.detach())[:, :, None])[:, :, 0]
        scores = torch.tensor(geometry.rule.decision_scores(plain))
        return cls(gaps.float(), weights @ torch.from_numpy(geometry.basis), scores, features)

    def take(self, index: Tensor | Array | slice) -> Self:
        return type(self)(*(each[index] for each in self))


class Encoded(NamedTuple):
    """Rows as the layers with learned weights take them."""

    directions: Tensor  # [N, rivals, directions]
    mask: Tensor  # [N, 1, features], with no columns where the last layer is not known.
    inputs: Tensor  # [N, inputs], of the gate.

    def take(self, index: Tensor) -> Self:
        return type(self)(*(each.index_select(0, index) for each in self))


class Head:
    """The network that predicts the slope toward each rival.

    It starts untrained, with its shapes and scales taken from the rows `seen` and their `slopes`.
    """

    def __init__(
        self, geometry: Geometry, seen: HeadInputs, slopes: Tensor, rng: np.random.Generator
    ) -> None:
        def normal(rows: int, columns: int, size: float) -> Tensor:
            return torch.tensor(rng.normal(0, size, (rows, columns)), dtype=torch.float32)

        self.geometry = geometry
        self.features = seen.features.shape[1]
        classes, directions = geometry.basis.shape
        known = geometry.to_features if self.features else None
        self._to_features = torch.zeros(directions, 0) if known is None else torch.tensor(known)
        self._masked = self._to_features.shape[1]
        self._has_mask = geometry.has_mask and known is not None
        first = seen.features[:, : self._masked].numpy()
        self._mask_slope = 1.0
        if self._masked:  # Without a Relu, the features themselves say which of them are at work.
            self._mask_slope = (
                mask_slope(first) if self._has_mask else 1 / (float(first.std()) or 1)
            )
        self._constant_units = _CONSTANT_UNITS * (classes > _MANY_CLASSES)

        inputs = self._inputs(seen)
        self._mean, spread = inputs.mean(0), inputs.std(0, correction=0)
        self._scale = 1 / (spread + _LEAST_SPREAD * spread.mean()).clamp(min=1e-12)
        self._axes = None
        if len(self._mean) > _MOST_INPUTS:
            scaled = ((inputs - self._mean) * self._scale).numpy()
            _, sizes, axes = randomized_svd(scaled, _COMPONENTS, n_iter=2, random_state=0)
            typical = math.sqrt(np.square(sizes).mean() / len(scaled)) or 1
            self._axes = torch.tensor(axes.T / typical)
        width = len(self._mean) if self._axes is None else self._axes.shape[1]

        units = _RANK + self._constant_units
        self._on_masked = normal(self._masked, _RANK, _FIRST_WEIGHTS * self._has_mask)
        self._on_directions = normal(directions, _RANK, _FIRST_WEIGHTS * (not self._has_mask))
        self._hidden = normal(width, _RANK, width**-0.5)
        self._gate = normal(_RANK, units, 0.1 * _RANK**-0.5)
        self._hidden_bias, self._gate_bias = torch.zeros(_RANK), torch.zeros(units)
        self._log_size = torch.zeros(1)
        self.weights = [self._on_masked, self._on_directions, self._hidden, self._gate]
        self.biases = [self._hidden_bias, self._gate_bias, self._log_size]

        low, middle, high = np.quantile(
            slopes[slopes > 0].numpy(), [_SLOPES_SEEN[0], 0.5, _SLOPES_SEEN[1]]
        )
        self._limits = float(low / _PAST_SEEN), float(high * _PAST_SEEN)
        self._log_size += (
            math.log(middle) - self.log_slopes(self.encode(seen.take(slice(512)))).median()
        )

    def encode(self, rows: HeadInputs) -> Encoded:
        """Standardise the rows for the learned layers. This has no learned weights itself."""
        mask = rows.features[:, None, : self._masked] * self._mask_slope
        inputs = (self._inputs(rows) - self._mean) * self._scale
        return Encoded(
            rows.directions,
            mask.clamp(0, 1) if self._has_mask else mask,
            inputs if self._axes is None else inputs @ self._axes,
        )

    def log_slopes(self, rows: Encoded) -> Tensor:
        """The log of the predicted slope toward each rival, [N, rivals]."""
        mixed = rows.directions @ self._on_directions
        if self._masked:
            mixed = mixed + (rows.directions @ self._to_features * rows.mask) @ self._on_masked
        units = mixed.abs()
        if self._constant_units:
            units = functional.pad(units, (0, self._constant_units), value=1)
        hidden = torch.addmm(self._hidden_bias, rows.inputs, self._hidden).relu()
        gate = torch.addmm(self._gate_bias, hidden, self._gate).sigmoid()
        return ((units * gate[:, None]).sum(2) + 1e-12).log() + self._log_size

    def distances(self, rows: HeadInputs) -> Tensor:
        """Each rival's gap over its predicted slope, [N, rivals], in the slopes' unit of length."""
        return rows.gaps / self.log_slopes(self.encode(rows)).exp().clamp(*self._limits)

    def export(self, quantile_map: QuantileMap, by_rival: bool = False) -> bytes:
        """The ONNX graph of the score, or with `by_rival` that of each rival's distance."""
        geometry = self.geometry
        graph = scorer_graph(result=(geometry.rivals,) if by_rival else ())
        if self.features:
            graph.input(FEATURES, DataType.FLOAT, ["N", self.features])
        op = graph.op
        rivals = Rivals(graph, geometry.rule, len(geometry.basis), geometry.rivals, signed=False)
        gated = op("Mul", self._write_units(graph, rivals), self._write_gate(graph, rivals))
        slopes = op("ReduceSum", gated, np.array([2]), keepdims=0)
        distances = op("Div", rivals.gaps, op("Clip", slopes, *map(np.array, self._limits)))
        if by_rival:
            mapped = quantile_map.write(graph, op("Flatten", distances, axis=0), is_column=False)
            by_rank = op("Reshape", mapped, np.array([geometry.rivals, -1]))
            return graph.finish(op("Transpose", by_rank))
        if geometry.rivals > 1:
            distances = op("ReduceMin", distances, axes=[0])
        return graph.finish(quantile_map.write(graph, distances, is_column=False))

    def _inputs(self, rows: HeadInputs) -> Tensor:
        """The gate's inputs. Where they hold the last layer's input, the scores add nothing."""
        if self._masked:
            return rows.features
        top = functional.one_hot(rows.scores.argmax(1), rows.scores.shape[1])
        return torch.cat([rows.scores - rows.scores.mean(1, keepdim=True), top, rows.features], 1)

    @torch.no_grad()
    def _write_units(self, graph: GraphWriter, rivals: Rivals) -> str:
        """Write `|A v|` [rivals, N, units], with all that is linear folded into the weights."""
        op, size = graph.op, float(self._log_size.exp())
        basis, on_directions = self.geometry.basis, self._on_directions.numpy() * size
        if not self._masked:
            mixed = rivals.weights_times(basis @ on_directions)
        else:
            mask, last_layer = FEATURES, basis @ self._to_features.numpy()
            if self._has_mask:
                mask = op("HardSigmoid", mask, alpha=self._mask_slope, beta=0.0)
            else:
                last_layer *= self._mask_slope
            # Ones go in front, for the directions themselves, and the earlier layers are cut off.
            pads = np.array([0, basis.shape[1], 0, self._masked - self.features])
            mask = op("Pad", mask, pads, np.array(1.0))
            masked = op("Mul", rivals.weights_times(np.hstack([basis, last_layer])), mask)
            mixed = op("MatMul", masked, np.vstack([on_directions, self._on_masked.numpy() * size]))
        units = op("Abs", mixed)
        if self._constant_units:
            return op("Pad", units, np.array([0, 0, 0, 0, 0, self._constant_units]), np.array(size))
        return units

    @torch.no_grad()
    def _write_gate(self, graph: GraphWriter, rivals: Rivals) -> str:
        """Write the gate, [N, units]."""
        op, inputs = graph.op, FEATURES
        hidden = self._hidden if self._axes is None else self._axes @ self._hidden
        weight = (self._scale[:, None] * hidden).numpy()
        bias = self._hidden_bias.numpy() - self._mean.numpy() @ weight
        if not self._masked:
            scores = rivals.scores()
            weight[: rivals.width] -= weight[: rivals.width].mean(axis=0)
            parts = [scores, op("Hardmax", scores), *([FEATURES] if self.features else [])]
            inputs = op("Concat", *parts, axis=1)
        hidden_units = op("Relu", op("Gemm", inputs, weight, bias))
        return op("Sigmoid", op("Gemm", hidden_units, self._gate.numpy(), self._gate_bias.numpy()))
