"""The logit margin as a scorer (Ngnawé et al., arXiv 2406.18451)."""

import numpy as np

from calibration.scorers.graph import Rivals, scorer_graph
from calibration.stats.evaluation import is_measured
from guard.bundle.decision import DecisionRule
from guard.detection.scorers import LOGITS
from guard.detection.verdicts import logit_margin
from guard.tensors import Array, TensorSpec


def typical_ratio(logits: Array, margin: Array) -> float:
    """The median margin for each unit of logit margin."""
    gap = logit_margin(logits)
    usable = (gap > 0) & is_measured(margin)
    return float(np.median(margin[usable] / gap[usable])) if usable.any() else 1.0


def fit_logit(logits: Array, margin: Array) -> bytes:
    """The graph of the logit margin, scaled into data units. The scale changes no flag."""
    graph = scorer_graph(TensorSpec(LOGITS, "FP32", logits.shape[1:]))
    top_two, _ = graph.op_with_indices("TopK", LOGITS, np.array([2]))
    first, second = (graph.op("Gather", top_two, np.array(rank), axis=1) for rank in (0, 1))
    gap = graph.op("Sub", first, second)
    return graph.finish(graph.op("Mul", gap, np.array(typical_ratio(logits, margin))))


def logit_gaps(rule: DecisionRule, classes: int, rivals: int, ratio: float) -> bytes:
    """The graph that a costly scorer starts from: each near rival's gap, times `ratio`."""
    graph = scorer_graph(result=(rivals,))
    gaps = Rivals(graph, rule, classes, rivals, signed=False).gaps
    return graph.finish(graph.op("Transpose", graph.op("Mul", gaps, np.array(float(ratio)))))
