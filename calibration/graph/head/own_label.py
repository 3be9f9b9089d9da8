"""Holding our decision rule to the label that the graph itself gives."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import numpy_helper
from scipy.special import expit

from calibration.graph.analysis import ancestors
from calibration.graph.head.outputs import ClassLabels
from guard.bundle.decision import DecisionRule
from guard.bundle.manifest import ModelSpec
from guard.detection.verdicts import logit_margin
from guard.errors import GuardError, quote
from guard.tensors import Array

_LIKE_A_LABEL = re.compile("label|class|predict|decision", re.IGNORECASE)
_TIE = 1e-6  # Of the logits' size. Nearer to a boundary, rounding decides.
_BISECTED_PAIRS = 8
_BISECTIONS = 30
_PINNED = 1e-4  # A cut-off is known once it lies between two probabilities this close.


@dataclass(frozen=True)
class OwnLabel:
    """An output that may hold the graph's decision."""

    name: str
    classes: int
    class_labels: ClassLabels | None

    @classmethod
    def find(
        cls, graph: onnx.GraphProto, spec: ModelSpec, labels: ClassLabels | None
    ) -> "OwnLabel | None":
        """One that is named like a label, or is computed from the scores."""
        shapes = [(spec.classes,)] if spec.decision.multi_label else [(), (1,)]
        fitting = [o.name for o in spec.outputs if o.dtype.kind != "f" and o.row_shape in shapes]
        labels = labels if labels and len(labels) == spec.classes else None
        if all(output.name != spec.scores_output for output in spec.outputs):  # It gives no more.
            name = next((o.name for o in spec.outputs if o.row_shape in shapes), None)
            return None if name is None else cls(name, spec.classes, labels)
        last = ancestors(graph, [spec.scores_output])[-1:]
        scores = {name for node in last for name in (*node.input[:1], *node.output)}
        derived = [
            name
            for name in fitting
            if any(scores.intersection(node.output) for node in ancestors(graph, [name]))
        ]
        name = next(iter([*filter(_LIKE_A_LABEL.search, fitting), *derived]), None)
        return None if name is None else cls(name, spec.classes, labels)

    def decisions(self, outputs: Mapping[str, Array]) -> Array:
        """As places among the classes, with -1 for a value that is none."""
        values = outputs[self.name]
        if values.size > len(values):
            return values.astype(np.int64)
        places = {label: n for n, label in enumerate(self.class_labels or range(self.classes))}
        return np.array([places.get(value, -1) for value in values.ravel().tolist()])


@dataclass(frozen=True)
class Labelled:
    """The graph's own decisions on all rows, beside its logits."""

    label: OwnLabel
    graph: onnx.GraphProto
    logits: Array
    decisions: Array
    # The logits and the decisions at that share of the way from some rows to others.
    between: Callable[[Array, Array, Array], tuple[Array, Array]]

    def differing(self, rule: DecisionRule) -> int:
        decided = rule.decide(self.logits)
        differs = (decided != self.decisions).reshape(len(decided), -1).any(axis=1)
        gap = logit_margin(replace(rule, flips=()).decision_scores(self.logits))
        is_clear = gap > _TIE * np.abs(self.logits).max(axis=1)
        # Votes do tie with a cut-off, and then the graph's side of it must be ours.
        return int(np.sum(differs & (is_clear | (rule.link == "votes" and bool(rule.cutoffs)))))


def follow_label(
    rule: DecisionRule, found: Labelled, is_given: bool
) -> tuple[DecisionRule, list[str]]:
    """The rule to guard, and any warnings. `is_given` says that the user named the cut-offs."""
    if found.decisions.min() < 0 or not (count := found.differing(rule)):
        return rule, []
    name = quote(found.label.name)
    differs = f"on {count:,} of {len(found.logits):,} rows"
    if is_given:
        usual = replace(rule, cutoffs=(0.5,) if rule.multi_label else ())
        if not found.differing(usual):
            return rule, []
        return rule, [
            f"The model's output {name} has a rule of its own, and differs from --cutoff "
            f"{differs}. The guard follows --cutoff, and says nothing of that output."
        ]
    if found.label.classes > 2 and not rule.multi_label:
        return rule, [
            f"The model's output {name} is not its highest score {differs}. The guard follows the "
            "highest score, so the promise is not about that output."
        ]
    for cutoff in _cutoffs(rule, found) if rule.link != "none" else ():
        if not found.differing(theirs := replace(rule, cutoffs=(cutoff,))):
            return theirs, [
                f"The model's output {name} cuts the probability at {cutoff:.4g}, so that is the "
                "decision that is guarded: give --cutoff for another."
            ]
    raise GuardError(
        f"the model's output {name} differs from its scores' own decision {differs}, and no one "
        "cut-off is known to give it; name the one that you act on with --cutoff"
    )


def _cutoffs(rule: DecisionRule, found: Labelled) -> Iterator[float]:
    """Those that may be the graph's: its constants, then the boundary between rows that differ."""
    shares, on = _probabilities(rule, found.logits), found.decisions > 0
    low, high = shares[~on].max(initial=0), shares[on].min(initial=1)
    nodes = ancestors(found.graph, [found.label.name])
    read = {name for node in nodes for name in node.input}
    tensors = [tensor for tensor in found.graph.initializer if tensor.name in read]
    tensors += [node.attribute[0].t for node in nodes if node.op_type == "Constant"]
    scalars = [numpy_helper.to_array(t) for t in tensors if t.data_type and math.prod(t.dims) == 1]
    constants = {float(str(each.ravel()[0])) for each in scalars if each.dtype.kind == "f"}
    for candidates in (constants, {float(expit(value)) for value in constants}):
        fitting = [c for c in candidates if 0 < c < 1 and low - _TIE <= c <= high + _TIE]
        if len(fitting) == 1:
            yield fitting[0]
            yield float(np.nextafter(np.float32(fitting[0]), np.float32(0)))  # For "at least".
    if rule.multi_label or on.all() or not on.any():
        return
    order = np.argsort(shares)
    offs, ons = order[~on[order]][::-1][:_BISECTED_PAIRS], order[on[order]][:_BISECTED_PAIRS]
    offs, ons = offs[: len(ons)], ons[: len(offs)]
    inside, outside = np.zeros(len(ons)), np.ones(len(ons))
    for _ in range(_BISECTIONS):
        middle = (inside + outside) / 2
        logits, decisions = found.between(offs, ons, middle)
        shares, on = _probabilities(rule, logits), decisions > 0
        low, high = shares[~on].max(initial=low), shares[on].min(initial=high)
        inside, outside = np.where(on, inside, middle), np.where(on, middle, outside)
    if abs(high - low) <= _PINNED and 0 < low + high < 2:
        yield float(low + high) / 2


def _probabilities(rule: DecisionRule, logits: Array) -> Array:
    """Of class 1, or of each label."""
    values = logits.astype(np.float64)
    if not rule.multi_label:
        values = values[:, 1] - (values[:, 0] if rule.link == "softmax" else 0)
    shares: Array = values if rule.link == "votes" else expit(values)
    return shares
