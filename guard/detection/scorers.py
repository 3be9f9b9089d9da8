"""Scorers as they are served: from one inference to an estimated margin for each row.

A scorer is made of ONNX graphs. Their inputs are named by the constants below, and their output is
`margin`:

- scorer.onnx is the *free* graph, which needs no further pass of the model. It reads `logits`, or
  `gaps` and `gap_weights`, and perhaps `features`. It gives [rows], or [rows, rivals] for the
  gradient and cascade scorers.
- gradient.onnx is the *costly* graph, which gives [pairs] for pairs of a row and a rival. It reads
  the same of the logits, the model's `input`, and each pair's `rival`.
- gradient_from_activations.onnx is the costly graph without a forward pass at the row. It reads
  each of the manifest's `activations` as `activation/NAME`. On a GPU, gradient.onnx runs instead.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Protocol, Self

import numpy as np

from guard.backends.onnx_runtime import OnnxGraph
from guard.bundle.decision import DecisionRule
from guard.bundle.folder import GRADIENT, GRADIENT_FROM_ACTIVATIONS, SCORER, Bundle
from guard.bundle.manifest import Band, ModelSpec
from guard.detection.verdicts import PREFIX, as_logits
from guard.tensors import Array, all_finite

INPUT = "input"  # The model's own input.
LOGITS = "logits"  # Float32 [N, scores]: the decision rule's `decision_scores`.
MODEL_LOGITS = "model_logits"  # Float32 [N, classes], before that rule.
# Float32 [N, rivals]: the rule's least gaps. And [N, rivals, classes]: their gradients.
GAPS, GAP_WEIGHTS = "gaps", "gap_weights"
MOST_GAPS = 9
FEATURES = "features"  # Float32 [N, features], from inside the model.
RIVAL = "rival"  # Int64 [N, 1]: which of its row's rivals a pair has, from the least gap as 0.
ACTIVATION = "activation/"  # Before the name of an inner tensor that model.onnx returns.
# The result: float32 [N], in data units. A cascade's free graph gives one for each rival.
MARGIN = "margin"
FEATURES_TENSOR = f"{PREFIX}features"  # The output of model.onnx that holds the features, if any.
EVERY_SCORE = Band(0.0, math.inf)


class Evidence(dict[str, Array]):
    """A batch's tensors by name. The gaps are worked out only for a graph that reads them."""

    __slots__ = ("rule", "tensors")
    rule: DecisionRule
    tensors: Mapping[str, Array]  # All that the model returned.

    def __missing__(self, name: str) -> Array:
        if name.startswith(ACTIVATION):
            return self.tensors[name.removeprefix(ACTIVATION)]
        if name not in (GAPS, GAP_WEIGHTS):
            raise KeyError(name)
        logits = self[MODEL_LOGITS]
        count = gap_count(self.rule, logits.shape[1])
        with np.errstate(all="ignore"):  # What is not finite gives no estimate.
            self[GAPS], self[GAP_WEIGHTS] = self.rule.nearest_gaps(logits, count)
        return self[name]


@lru_cache
def gap_count(rule: DecisionRule, classes: int) -> int:
    """How many rivals `GAPS` has."""
    return min(MOST_GAPS, rule.most_rivals(classes))


def logit_evidence(logits: Array, decision: DecisionRule) -> Evidence:
    evidence = Evidence()
    evidence.rule = decision
    evidence[MODEL_LOGITS], evidence[LOGITS] = logits, decision.decision_scores(logits)
    return evidence


def gather_evidence(batch: Array, tensors: Mapping[str, Array], model: ModelSpec) -> Evidence:
    """The evidence in a batch and the model's outputs on it."""
    evidence = logit_evidence(as_logits(tensors[model.logits_tensor]), model.decision)
    evidence[INPUT], evidence.tensors = batch, tensors
    if FEATURES_TENSOR in tensors:
        evidence[FEATURES] = tensors[FEATURES_TENSOR]
    return evidence


class Scorer(Protocol):
    def __call__(self, evidence: Evidence) -> Array:
        """Each row's estimated margin, from that row alone. It is not finite if there is none."""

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
    """A free margin for each pair of a row and a rival, and for some pairs a costly one instead.

    A row's score is the least of its pairs'. A pair gets the costly margin if its free one is at
    most `rival_ratio` times the row's least, and both lie in the band.
    """

    def __init__(self, free: OnnxGraph, costly: OnnxGraph, band: Band, rival_ratio: float) -> None:
        self._free, self._costly = free, costly
        self._band, self._rival_ratio = band, rival_ratio

    def __call__(self, evidence: Evidence) -> Array:
        margins = self.free_margins(evidence)
        score: Array = self.refined(evidence, margins).min(axis=1)
        return score

    def free_margins(self, evidence: Evidence) -> Array:
        """The free graph's margins, [rows, rivals]. Before format version 7, a row is one pair."""
        margins = self._free.output(MARGIN, evidence)
        return margins.reshape(len(margins), -1)

    def refined(self, evidence: Evidence, margins: Array) -> Array:
        """The free margins, overwritten for the chosen pairs. One without an estimate gets 0."""
        rows, rivals = chosen_pairs(margins, self._band, self._rival_ratio).nonzero()
        if len(rows):
            costly = self._costly.output(MARGIN, self._of_pairs(evidence, rows, rivals))
            margins[rows, rivals] = np.where(np.isfinite(costly), costly, 0)
        return margins

    def warm_up(self, evidence: Evidence) -> None:
        self._free.warm_up(*[evidence[name] for name in self._free.inputs])
        rows = np.arange(len(evidence[LOGITS]))
        feed = self._of_pairs(evidence, rows, 0 * rows)
        self._costly.warm_up(*[feed[name] for name in self._costly.inputs])

    def _of_pairs(self, evidence: Evidence, rows: Array, rivals: Array) -> dict[str, Array]:
        feed = {name: evidence[name] for name in self._costly.inputs if name != RIVAL}
        if rows.tolist() != list(range(len(evidence[LOGITS]))):  # Activations are dear to copy.
            feed = {name: values.take(rows, axis=0) for name, values in feed.items()}
        return feed | {RIVAL: rivals[:, None]}


def chosen_pairs(margins: Array, band: Band, rival_ratio: float) -> Array:
    """Which of the free margins [N, rivals] a cascade replaces."""
    least = margins.min(axis=1, keepdims=True)
    is_near = margins / np.float32(rival_ratio) <= least
    chosen: Array = is_near & (least >= band.low) & (margins < band.high)
    return chosen


@dataclass(frozen=True)
class ScorerGraphs:
    """A free graph, a gradient graph, or both. Without a band, all rows get gradients."""

    free: bytes | None = field(default=None, repr=False)
    gradient: bytes | None = field(default=None, repr=False)
    band: Band | None = None
    rival_ratio: float | None = None
    # The gradient graph without its forward pass, for where the model's activations are at hand.
    from_activations: bytes | None = field(default=None, repr=False)

    @classmethod
    def of(cls, bundle: Bundle) -> Self:
        free, gradient, shorter = map(bundle.graph, (SCORER, GRADIENT, GRADIENT_FROM_ACTIVATIONS))
        return cls(free, gradient, bundle.manifest.band, bundle.manifest.rival_ratio, shorter)

    def open(
        self, fixed_batch: int | None = None, threads: int | None = None, device: str = "cpu"
    ) -> Scorer:
        """Open the scorer. The arguments apply to the gradient graph, since free ones are small."""
        graphs = [] if self.free is None else [OnnxGraph(self.free, threads=1)]
        if self.gradient is not None:
            graph = (device == "cpu" and self.from_activations) or self.gradient
            graphs.append(OnnxGraph(graph, fixed_batch=fixed_batch, threads=threads, device=device))
        if len(graphs) == 1:
            return GraphScorer(graphs[0])
        return Cascade(graphs[0], graphs[1], self.band or EVERY_SCORE, self.rival_ratio or 1)


def brittle_in_doubt(score: Array, logits: Array) -> Array:
    """The score, with 0 for each row where it or a logit is not finite."""
    if all_finite(logits) and all_finite(score):
        return score
    return np.where(np.isfinite(logits).all(axis=1) & np.isfinite(score), score, 0)
