"""Scorers as they are served: from what one inference shows, to an estimated margin for each row.

Each is made of ONNX graphs whose inputs say, by their names, which evidence they read.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol, Self

import numpy as np

from guard.backends.onnx_runtime import OnnxGraph
from guard.bundle.decision import DecisionRule
from guard.bundle.manifest import Band, ModelSpec
from guard.detection.verdicts import PREFIX, as_logits
from guard.tensors import Array, all_finite, all_true

INPUT = "input"  # The model's own input.
LOGITS = "logits"  # Float32 [N, scores]: the decision rule's `decision_scores`.
MODEL_LOGITS = "model_logits"  # Float32 [N, classes], before that rule.
# Float32 [N, rivals]: the rule's least gaps. And [N, rivals, classes]: their gradients.
GAPS, GAP_WEIGHTS = "gaps", "gap_weights"
MOST_GAPS = 9
FEATURES = "features"  # Float32 [N, features], from inside the model.
MARGIN = "margin"  # The result: float32 [N], in data units.
FEATURES_TENSOR = f"{PREFIX}features"  # The output of model.onnx that holds the features, if any.


class Evidence(dict[str, Array]):
    """A batch's tensors by name. The gaps are worked out only for a graph that reads them."""

    __slots__ = ("rule",)
    rule: DecisionRule

    def __missing__(self, name: str) -> Array:
        if name not in (GAPS, GAP_WEIGHTS):
            raise KeyError(name)
        logits = self[MODEL_LOGITS]
        count = min(MOST_GAPS, self.rule.most_rivals(logits.shape[1]))
        with np.errstate(all="ignore"):  # What is not finite gives no estimate.
            self[GAPS], self[GAP_WEIGHTS] = self.rule.nearest_gaps(logits, count)
        return self[name]

    def of_rows(self, rows: Array) -> Self:
        some = type(self)({name: tensor[rows] for name, tensor in self.items()})
        some.rule = self.rule
        return some


def logit_evidence(logits: Array, decision: DecisionRule) -> Evidence:
    evidence = Evidence()
    evidence.rule = decision
    evidence[MODEL_LOGITS], evidence[LOGITS] = logits, decision.decision_scores(logits)
    return evidence


def gather_evidence(batch: Array, tensors: Mapping[str, Array], model: ModelSpec) -> Evidence:
    """The evidence in a batch and the model's outputs on it."""
    evidence = logit_evidence(as_logits(tensors[model.logits_tensor]), model.decision)
    evidence[INPUT] = batch
    if FEATURES_TENSOR in tensors:
        evidence[FEATURES] = tensors[FEATURES_TENSOR]
    return evidence


class Scorer(Protocol):
    def __call__(self, evidence: Evidence) -> Array:
        """A row's score depends on that row alone. One that is not finite means "no estimate"."""

    def warm_up(self, evidence: Evidence) -> None:
        """Prepare each of its graphs for serving, on rows like these."""


class GraphScorer:
    def __init__(self, graph: OnnxGraph) -> None:
        self._graph = graph

    def __call__(self, evidence: Mapping[str, Array]) -> Array:
        return self._graph.output(MARGIN, evidence)

    def warm_up(self, evidence: Evidence) -> None:
        self._graph.warm_up(*[evidence[name] for name in self._graph.inputs])


class Cascade:
    """The free score, replaced by the costly one where it lies in the band."""

    def __init__(self, free: Scorer, costly: Scorer, band: Band) -> None:
        self._free, self._costly, self._band = free, costly, band

    def __call__(self, evidence: Evidence) -> Array:
        score = self._free(evidence)
        unsure = self._band.holds(score)
        if not all_true(~unsure):
            score[unsure] = self._costly(evidence.of_rows(unsure))
        return score

    def warm_up(self, evidence: Evidence) -> None:
        self._free.warm_up(evidence)
        self._costly.warm_up(evidence)


@dataclass(frozen=True)
class ScorerGraphs:
    """A free graph, a gradient graph, or for a cascade both and a band."""

    free: bytes | None = field(default=None, repr=False)
    gradient: bytes | None = field(default=None, repr=False)
    band: Band | None = None

    def open(
        self, fixed_batch: int | None = None, threads: int | None = None, device: str = "cpu"
    ) -> Scorer:
        """The arguments are the model's, and hold for its gradients. Free graphs are small."""
        stages = []
        if self.free is not None:
            stages.append(GraphScorer(OnnxGraph(self.free, threads=1)))
        if self.gradient is not None:
            graph = OnnxGraph(
                self.gradient, fixed_batch=fixed_batch, threads=threads, device=device
            )
            stages.append(GraphScorer(graph))
        return stages[0] if self.band is None else Cascade(stages[0], stages[1], self.band)


def brittle_in_doubt(score: Array, logits: Array) -> Array:
    """The score, with 0 for each row where it or a logit is not finite."""
    if all_finite(logits) and all_finite(score):
        return score
    return np.where(np.isfinite(logits).all(axis=1) & np.isfinite(score), score, 0)
