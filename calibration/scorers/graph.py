"""The form of a scorer's graph, as `guard.detection.scorers` runs it, and its rivals' gaps."""

import numpy as np

from calibration.graph.writer import DataType, GraphWriter
from guard.bundle.decision import DecisionRule
from guard.detection.scorers import GAP_WEIGHTS, GAPS, LOGITS, MARGIN, gap_count
from guard.tensors import Array, TensorSpec


def scorer_graph(*sources: TensorSpec, result: tuple[int, ...] = ()) -> GraphWriter:
    """Begin a graph from the inputs `sources` to the margin, which has the row shape `result`."""
    return GraphWriter("guard_scorer", sources, TensorSpec(MARGIN, "FP32", result))


def scores_show_all_gaps(rule: DecisionRule, classes: int) -> bool:
    """Whether a row's gaps are those from its highest decision score to each other one."""
    return rule.kind.takes_highest and (not rule.flips or rule.decisions(classes) == 2)


class Rivals:
    """Writes the `count` least gaps of each row, and their gradients by the logits: their weights.

    They are those of `DecisionRule.nearest_gaps`. Where the decision scores show the same, the
    graph ranks those itself, which is faster. Without `signed`, a gap's weights may be negated.
    Rivals are the first axis, as in `gaps` [count, N], so that a row's own tensors broadcast.
    """

    def __init__(
        self, graph: GraphWriter, rule: DecisionRule, classes: int, count: int, signed: bool = True
    ) -> None:
        self._graph = graph
        self._classes = classes
        self._by_score = None if rule.kind.scores_are_logits else rule.affine(classes)[0].T
        self.width = rule.decision_scores(np.zeros((1, classes), np.float32)).shape[1]
        self._count, self._ranked = count, None
        op = graph.op
        if scores_show_all_gaps(rule, classes) or (rule.multi_label and not signed):
            top, ranked = graph.op_with_indices("TopK", self.scores(), np.array([count + 1]))
            first_minus_each = np.hstack([np.ones((count, 1)), -np.eye(count)])
            self.gaps = op("Gemm", first_minus_each, top, transB=1)
            self._ranked = op("Transpose", ranked)
            return
        given = gap_count(rule, classes)
        gaps = graph.input(GAPS, DataType.FLOAT, ["N", given])
        weights = graph.input(GAP_WEIGHTS, DataType.FLOAT, ["N", given, classes])
        if count < given:
            gaps, weights = (
                op("Gather", each, np.arange(count), axis=1) for each in (gaps, weights)
            )
        self.gaps, self._weights = op("Transpose", gaps), op("Transpose", weights, perm=[1, 0, 2])

    def scores(self) -> str:
        """The name of the decision scores [N, width], which become an input on first use."""
        if LOGITS not in self._graph.graph.inputs:
            self._graph.input(LOGITS, DataType.FLOAT, ["N", self.width])
        return LOGITS

    def weights(self) -> str:
        """Write each gap's gradient by the logits, [count, N, classes]."""
        if self._ranked is None:
            return self._weights
        if self._by_score is not None:
            return self.weights_times(np.eye(self._classes))
        op = self._graph.op
        is_ranked = op("Equal", op("Unsqueeze", self._ranked, np.array([2])), np.arange(self.width))
        return self._first_minus_each(self._graph.as_float(is_ranked))

    def weights_times(self, table: Array) -> str:
        """Write the weights times `table` [classes, columns], which gives [count, N, columns]."""
        op = self._graph.op
        if self._ranked is None:
            return op("MatMul", self._weights, table)
        table = table if self._by_score is None else self._by_score @ table
        return self._first_minus_each(op("Gather", table, self._ranked))

    def _first_minus_each(self, by_rank: str) -> str:
        first_and_rest = self._graph.node("Split", [by_rank, np.array([1, self._count])], {}, 2)
        return self._graph.op("Sub", *first_and_rest)
