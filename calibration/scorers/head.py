"""The pseudo-margin's network, in torch to be trained and as ONNX to be served.

To first order, the distance to a rival class is its logit gap over that gap's slope. The network
guesses each rival's slope, and the score is the least of the distances. So it learns only a
correction to the logit margin, starts out equal to it, and is zero at a tie as it must be.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from calibration.scorers.graph import scorer_graph
from calibration.scorers.link import Link
from guard.detection.scorers import FEATURES, LOGITS
from guard.tensors import Array, TensorSpec

_HIDDEN = 32
_FEATURES_LENGTH = 1.6  # Of a typical row, beside 1 for the class and about 3 for the gaps.
# However strange the evidence, no rival's gap is scaled by more than this, either way.
_MAX_LOG_CORRECTION = math.log(8)
_NOT_A_RIVAL = 1e30  # Added to the predicted class's own gap, to keep it out of the minimum.


@dataclass(frozen=True)
class Head:
    """Its input is [gaps, predicted class, features]. It may have no features."""

    gap_scale: float
    feature_mean: Tensor
    feature_scale: float
    hidden_weight: Tensor  # [2 * classes + features, hidden]
    hidden_bias: Tensor
    out_weight: Tensor  # [hidden, classes]
    out_bias: Tensor

    @classmethod
    def untrained(cls, logits: Array, features: Array, rng: np.random.Generator) -> Self:
        classes, mean = logits.shape[1], features.mean(axis=0)
        length = math.sqrt(np.square(features - mean).sum(axis=1).mean())
        weight = rng.normal(0, (2 * classes) ** -0.5, (2 * classes + len(mean), _HIDDEN))
        return cls(
            gap_scale=1 / max(float(logits.std(axis=1).mean()), 1e-12),
            feature_mean=torch.tensor(mean),
            feature_scale=_FEATURES_LENGTH / max(length, 1e-12),
            hidden_weight=torch.tensor(weight, dtype=torch.float32, requires_grad=True),
            hidden_bias=torch.zeros(_HIDDEN, requires_grad=True),
            out_weight=torch.zeros(_HIDDEN, classes, requires_grad=True),
            out_bias=torch.zeros(classes, requires_grad=True),
        )

    @property
    def parameters(self) -> list[Tensor]:
        return [self.hidden_weight, self.hidden_bias, self.out_weight, self.out_bias]

    @property
    def features(self) -> int:
        return len(self.feature_mean)

    def encode(self, logits: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        """Each rival's gap [N, classes], and the network's input."""
        gaps = logits.amax(1, keepdim=True) - logits
        predicted = torch.zeros_like(logits).scatter_(1, logits.argmax(1, keepdim=True), 1)
        centred = (gaps - gaps.mean(1, keepdim=True)) * self.gap_scale
        scaled = (features - self.feature_mean) * self.feature_scale
        return gaps + predicted * _NOT_A_RIVAL, torch.cat([centred, predicted, scaled], 1)

    def correction(self, encoded: Tensor, rivals: Tensor | None = None) -> Tensor:
        """[N, classes]: the log of the factor on each gap. Or only for each row's `rivals`."""
        hidden = torch.addmm(self.hidden_bias, encoded, self.hidden_weight).relu()
        correction = torch.addmm(self.out_bias, hidden, self.out_weight)
        if rivals is not None:
            correction = correction.gather(1, rivals)
        return correction.clamp(-_MAX_LOG_CORRECTION, _MAX_LOG_CORRECTION)

    def score(self, logits: Tensor, features: Tensor) -> Tensor:
        """[N], in the units of the logits."""
        gaps, encoded = self.encode(logits, features)
        return (gaps * self.correction(encoded).exp()).amin(1)

    def export(self, link: Link) -> bytes:
        weight, bias, out_weight, out_bias = (p.detach().numpy() for p in self.parameters)
        classes = len(out_bias)
        # Centring and scaling are linear, so they go into the weights. Each node costs time.
        on_gaps, on_class, on_features = np.split(weight, [classes, 2 * classes])
        on_gaps = (on_gaps - on_gaps.mean(axis=0)) * self.gap_scale
        on_features = on_features * self.feature_scale
        weight = np.vstack([on_gaps, on_class, on_features])
        bias = bias - self.feature_mean.numpy() @ on_features

        extra = [TensorSpec(FEATURES, "FP32", (self.features,))] if self.features else []
        graph = scorer_graph(classes, *extra)
        op, limit = graph.op, np.array(_MAX_LOG_CORRECTION)
        gaps = op("Sub", op("ReduceMax", LOGITS, axes=[1]), LOGITS)
        predicted = op("Hardmax", LOGITS)
        encoded = op("Concat", gaps, predicted, *(spec.name for spec in extra), axis=1)
        correction = op("Gemm", op("Relu", op("Gemm", encoded, weight, bias)), out_weight, out_bias)
        factor = op("Exp", op("Clip", correction, -limit, limit))
        rival_gaps = op("Add", gaps, op("Mul", predicted, np.array(_NOT_A_RIVAL)))
        score = op("ReduceMin", op("Mul", rival_gaps, factor), axes=[1])
        return graph.finish(link.write(graph, score))
