"""The form of a scorer's graph, as `guard.detection.scorers` runs it."""

from calibration.graph.writer import GraphWriter
from guard.detection.scorers import LOGITS, MARGIN
from guard.tensors import TensorSpec


def scorer_graph(classes: int, *others: TensorSpec) -> GraphWriter:
    """From the logits, and any other evidence."""
    sources = [TensorSpec(LOGITS, "FP32", (classes,)), *others]
    return GraphWriter("guard_scorer", sources, TensorSpec(MARGIN, "FP32", ()))
