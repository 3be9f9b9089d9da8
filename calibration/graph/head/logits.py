"""Finding the logits behind a model's scores. Probabilities saturate, and so hide the margin.

- Behind an order-preserving map, such as a Softmax, a temperature, percentages or a Log, the logits
  are that map's input.
- A forest's votes serve as they are.
- A single score is the probability of class 1 if it stays in [0, 1] on real rows and far from them,
  and otherwise a binary logit.
- An SVM with a score for each pair of classes decides for the class with the most wins.
- Where scores are rounded so that they can tie, the first of the highest wins, as in ArgMax. Such a
  model has no proofs.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import onnx_ir as ir

from calibration.graph.analysis import Graph, attributes_of, names
from calibration.graph.head.options import DecisionOptions
from calibration.graph.head.order_preserving import QUANTISERS, SOFTMAXES, steps_behind
from calibration.graph.head.outputs import Dependents, one_vs_one_classes
from calibration.graph.head.probing import Runs, tolerance_of
from calibration.graph.links import expit, log_softmax, softmax
from calibration.graph.lower import BEFORE_ROUNDING, LOGITS, is_classical
from calibration.graph.writer import NodeWriter
from calibration.memory import stop_if_out_of_memory
from guard.backends.onnx_runtime import runtime_errors
from guard.bundle.decision import Link
from guard.bundle.manifest import Activation
from guard.detection.activations import LEAST_LEAD, LOSERS_SHARE, one_vs_one_leads
from guard.errors import GuardError, quote
from guard.tensors import Array

_LEAST_PROBABILITY = 1e-37
_ROUNDING = 1e-4
_HALF_ROUNDING = 1e-2
_FAR = (3, 1000)  # The sizes of the noise that tests a score's range, in units of a row's own.
_STRAY = 0.3  # A regression on 0 and 1 passes them by less than this.
_ROWS_TO_TELL = 20
_SAMPLE_ROWS = 7
_LINKS: dict[str, Link] = {
    "softmax": "softmax",
    "log_softmax": "softmax",
    "sigmoid": "sigmoid",
    "sigmoid_pair": "sigmoid",
}


@dataclass(frozen=True)
class Logits:
    """One candidate for a model's logits, and how its scores follow from them."""

    graph: Graph  # A copy of the model's, with the logits among its outputs.
    tensor: str
    activation: Activation
    link: Link
    is_probability: bool = True  # The link gives a probability that the model itself shows.


class Scores:
    """A model's class scores, with their values on real rows."""

    def __init__(
        self, runs: Runs, name: str, stated: DecisionOptions, dependents: Dependents
    ) -> None:
        self._runs, self._graph, self._name = runs, runs.graph, name
        self._stated, self._dependents = stated, dependents
        self._steps = steps_behind(self._graph, name)
        self._real = runs([name, *(step.source for step in self._steps)])
        self._shape = self._real[0][name].shape[1:]
        self.values = runs.rows_of(self._real, name)
        self._is_single = self.values.shape[1] == 1
        is_pairs = len(self._shape) == 2 and self._shape[0] > 1 and self._shape[1] == 2
        self.are_pairs = is_pairs and _sum_to_one(self.values.reshape(-1, 2))
        self._rounding = _HALF_ROUNDING if runs.precision == "FP16" else _ROUNDING

    def of_classes(self) -> Iterator[Logits]:
        """Yield the candidates under which a row has one class, the deepest logits first."""
        if not self._dependents.labels and not self._stated.ranks:
            self._check_one_class()
        end = self._graph.producer(self._steps[-1].source if self._steps else self._name)
        if end is not None and (inside := self._hidden_logits(end)) is not None:
            yield inside
        for depth in reversed(range(len(self._steps))):
            if self._steps[depth].saturates:
                yield from self._behind(depth)
        yield self._from_scores()

    def of_labels(self) -> Iterator[Logits]:
        """Yield the candidates under which each score is a label of its own. A Softmax has none."""
        if self._is_single or (not self.are_pairs and self._are_exclusive):
            return
        last = next((n for n, step in enumerate(self._steps) if step.saturates), None)
        if last is not None and not self.are_pairs:
            yield from (each for each in self._behind(last, False) if each.link == "sigmoid")
        if self.are_pairs or (self._is_smooth and self._is_probability):
            yield self._from_probabilities()
        else:
            is_votes = self._is_probability or self._stated.score_type == "probability"
            yield Logits(self._graph, self._name, "none", "votes" if is_votes else "sigmoid")

    def shape_of(self, logits: Logits) -> tuple[int, ...]:
        """The shape of a batch's logits. Only the head runs, which spares loading the weights."""
        known = self._real[0]
        return logits.graph.function(known, [logits.tensor])(known)[logits.tensor].shape

    def _behind(self, depth: int, one_class: bool = True) -> Iterator[Logits]:
        """Yield the input of the step at `depth` as logits, if it decides as the scores do."""
        steps = self._steps[: depth + 1]
        sign = -1 if sum(step.falls for step in steps) % 2 else 1
        writer, source = self._writer(), steps[-1].source
        if steps[-1].node.op_type == "QLinearSoftmax":
            logits = writer.op("DequantizeLinear", *names(steps[-1].node.inputs)[:3])
            yield self._exposed(writer, logits, "softmax", "softmax")
            return
        rounding = [step.source for step in steps if step.node.op_type in QUANTISERS]
        shown = self._runs.rows_of(self._real, rounding[-1] if rounding else self._name)
        values = sign * self._runs.rows_of(self._real, source)
        activation = _activation(values, shown, self._rounding)
        if activation == "other" and self._is_classical:
            return  # Without gradients, nothing is gained.
        scores_at = self._scores_at(source, sign)
        ramp = np.linspace(-3, 3, values.shape[1])
        if np.array_equal(scores_at(ramp), scores_at(-ramp)):
            raise GuardError(
                f"the model's output {quote(self._name)} is the same for every row, as a Softmax "
                "of one score or along the rows is; export it with a Sigmoid, or on the right axis"
            )
        if values.shape[1] == 1 and not (self._dependents.labels or _is_centred(scores_at)):
            return
        logits = writer.op("Neg", source) if sign < 0 else source
        link = _LINKS.get(activation, "softmax")
        found = Logits(writer.graph, LOGITS, activation, link, activation != "other")
        if activation == "sigmoid" and values.shape[1] == 2 and one_class and _sum_to_one(shown):
            logits, found = _second(writer, logits), replace(found, activation="sigmoid_pair")
        found = replace(found, activation="other") if rounding else found
        ranks = one_class and values.shape[1] > 1
        is_coarse = (
            not _resolves_near_ties(scores_at, values, self._runs) if ranks else bool(rounding)
        )
        if not is_coarse or self._dependents.labels:
            plain = NodeWriter(writer.graph.copy(), f"{LOGITS}/")
            plain.output(logits, LOGITS)
            yield replace(found, graph=plain.graph)
        if is_coarse:
            exact = writer.output(logits, BEFORE_ROUNDING)
            writer.remove_output(exact)
            is_ranked = ranks and found.activation != "sigmoid_pair"
            writer.output(_with_ties(writer, exact, self._name) if is_ranked else exact, LOGITS)
            yield replace(found, activation="other")

    def _hidden_logits(self, node: ir.Node) -> Logits | None:
        """Rebuild the logits of a scikit-learn SVM or linear classifier, which hides them."""
        writer, is_last = self._writer(), not any(step.saturates for step in self._steps)
        if (classes := one_vs_one_classes(node)) and is_last:
            if classes == 2:  # Its own label gets the lower score.
                return self._exposed(writer, writer.op("Neg", self._name), "negation", "none")
            logits = _from_one_vs_one(writer, self._name, classes)
            return self._exposed(writer, logits, "one_vs_one", "none")
        if self._dependents.is_one_vs_one and not self._is_single:  # Each score is about its wins.
            wins = writer.op("Floor", writer.op("Add", self._name, np.array(0.5)))
            logits = writer.op("Add", self._name, writer.op("Hardmax", wins))
            return self._exposed(writer, logits, "one_vs_rest", "none")
        if node.op_type != "LinearClassifier" or any(step.falls for step in self._steps):
            return None
        given = attributes_of(node)
        transform = given.get("post_transform", "NONE")
        has_one_row = len(given.get("intercepts", ())) == 1 and self.values.shape[1] == 2
        if transform not in ("SOFTMAX", "LOGISTIC") and not (has_one_row and transform != "PROBIT"):
            return None
        logits = writer.like(node, names(node.inputs), post_transform="NONE")[1]
        if has_one_row and transform != "LOGISTIC":  # Its scores are 1 - z and z.
            return self._exposed(writer, _second(writer, logits), "pair", "none")
        runs = replace(self._runs, graph=writer.graph)
        values = runs.rows_of(runs([logits]), logits)
        if transform == "LOGISTIC" and (has_one_row or not values.sum(axis=1).any()):
            logits, values = _second(writer, logits), values[:, 1:]
        activation = _activation(values, self.values, self._rounding)
        found = self._exposed(writer, logits, activation, _LINKS.get(activation, "softmax"))
        return replace(found, is_probability=activation != "other")

    def _from_scores(self) -> Logits:
        """Take the scores themselves as the logits, or their logs if they are probabilities."""
        stated = self._stated.score_type
        if self._is_single and (stated == "probability" or (not stated and self._is_probability)):
            return self._from_probabilities()
        if self._is_single and not stated and not self._dependents.labels:
            self._check_logit()
        if not self._is_single and _sum_to_one(self.values, self._rounding):
            if not self._is_smooth:
                return Logits(self._graph, self._name, "none", "votes")
            writer = self._writer()
            floored = writer.op("Max", writer.as_float(self._name), np.array(_LEAST_PROBABILITY))
            return self._exposed(writer, writer.op("Log", floored), "softmax", "softmax")
        # A network's bare scores are logits. Those of an SVM or the like are on no known scale.
        is_bare = not any(step.saturates for step in self._steps) or stated == "logit"
        nodes = self._graph.ancestors([self._name])
        has_scale = stated == "logit" or not any(n.op_type.endswith("Classifier") for n in nodes)
        found = Logits(self._graph, self._name, "none", "softmax" if has_scale else "none", is_bare)
        if self._real[0][self._name].dtype.kind == "f":
            return found
        writer = self._writer()
        return replace(found, graph=writer.graph, tensor=writer.output(self._name, LOGITS))

    def _from_probabilities(self) -> Logits:
        """Derive logits from the probability of class 1, or from that of each label.

        Each probability may come in a pair with its complement.
        """
        writer = self._writer()
        op, shown = writer.op, writer.as_float(self._name)
        shown = op("Gather", shown, np.array(1), axis=2) if self.are_pairs else op("Flatten", shown)
        rest = op("Sub", np.array(1.0), shown)
        if self._is_smooth and (self.are_pairs or self._is_probability):
            logs = op("Log", op("Max", shown, np.array(_LEAST_PROBABILITY)))
            rest = op("Log", op("Max", rest, np.array(np.finfo(np.float32).epsneg)))
            activation: Activation = "sigmoid_pair" if self.are_pairs else "sigmoid"
            return self._exposed(writer, op("Sub", logs, rest), activation, "sigmoid")
        if self.are_pairs:
            return self._exposed(writer, shown, "pair", "votes")
        return self._exposed(writer, op("Concat", rest, shown, axis=1), "probability", "votes")

    def _check_one_class(self) -> None:
        """Stop if each class has a probability of its own, since several may then apply."""
        last = next((step.node.op_type for step in self._steps if step.saturates), None)
        if self._is_single or self._are_exclusive:
            return
        if last == "Sigmoid" or (self._is_probability and self._far.sum(axis=1).max() > 1.01):
            raise GuardError(
                f"the model's output {quote(self._name)} gives each class a probability of its "
                "own; give --multi-label if a row can have several, or --top-k 1 if you act on "
                "the highest"
            )

    def _check_logit(self) -> None:
        """Stop unless a single score that is no probability can be a logit, which is cut at 0."""
        name, cut = quote(self._name), min(self._stated.cutoffs, default=0.5)

        def strays(values: Array) -> bool:
            return bool(np.all(np.abs(values - 0.5) <= 0.5 + _STRAY) and values.max() > cut)

        if strays(self.values) and (len(self.values) >= _ROWS_TO_TELL or strays(self._far)):
            raise GuardError(
                f"the model's output {name} lies about between 0 and 1, but is no probability by "
                "its graph; give --score-type probability if it is one, or --score-type logit"
            )
        if any(step.saturates for step in self._steps) and (np.ptp(self._far > 0) == 0):
            raise GuardError(
                f"the model's output {name} is no probability and never crosses 0, so its "
                "decision is unknown; export it with its label, or give --score-type logit"
            )

    @cached_property
    def _are_exclusive(self) -> bool:
        """Whether a row's scores share one total."""
        sums = self.values.sum(axis=1)
        is_even = (
            np.ptp(sums) <= self._rounding * np.abs(sums).max() and np.ptp(self.values, 0).any()
        )
        has_softmax = any(step.node.op_type in SOFTMAXES for step in self._steps)
        return bool(has_softmax or (is_even and self.values.min() >= 0))

    @cached_property
    def _is_classical(self) -> bool:
        return is_classical(self._graph, self._name)

    @cached_property
    def _is_smooth(self) -> bool:
        """Whether the scores vary smoothly, so that their logs can serve as logits.

        A forest's votes do not: they are often 0 or 1, and tie with a cut-off.
        """
        return not self._is_classical or any(
            node.op_type in ("Sigmoid", "Softmax")
            or getattr(node.attributes.get("post_transform"), "value", 0) not in (0, "NONE")
            for node in self._graph.ancestors([self._name])
        )

    @cached_property
    def _is_probability(self) -> bool:
        """Whether the scores lie in [0, 1] on real rows, and far from them. A logit would not."""
        return _are_probabilities(self.values) and _are_probabilities(self._far)

    @cached_property
    def _far(self) -> Array:
        """The scores on real rows, and on noise of several times their size."""
        rng, sample = np.random.default_rng(0), self._runs.rows[:_SAMPLE_ROWS]
        size = np.abs(np.nan_to_num(sample)).max(axis=0).astype(float) + 1
        noise = np.concatenate([f * size * rng.uniform(-1, 1, sample.shape) for f in _FAR * 4])
        run = self._graph.function(self._runs.feed(sample[0]), [self._name])
        found = [self.values]
        for row in (*noise, *-noise):
            try:
                with np.errstate(all="ignore"):
                    found.append(self._runs.rows_of([run(self._runs.feed(row))], self._name))
            except runtime_errors() as error:  # A model need not answer on noise.
                stop_if_out_of_memory(error)
        every = np.concatenate(found)
        return np.asarray(every[np.isfinite(every).all(axis=1)])

    def _scores_at(self, source: str, sign: int) -> "_ScoresAt":
        """Compile the function from one row's logits, as the tensor `source`, to its scores."""
        given = {source: self._real[0][source], **self._runs.feed(self._runs.rows[0])}
        run = self._graph.function(given, [self._name])

        def scores_at(logits: Array) -> Array:
            tensor = np.resize(sign * logits, given[source].shape).astype(given[source].dtype)
            return np.asarray(self._runs.rows_of([run(given | {source: tensor})], self._name)[0])

        return scores_at

    def _writer(self) -> NodeWriter:
        return NodeWriter(self._graph.copy(), f"{LOGITS}/")

    def _exposed(self, writer: NodeWriter, logits: str, how: Activation, link: Link) -> Logits:
        return Logits(writer.graph, writer.output(logits, LOGITS), how, link)


_ScoresAt = Callable[[Array], Array]  # From one row's logits to its scores.


def _activation(logits: Array, scores: Array, rounding: float) -> Activation:
    """The name of the standard function that maps `logits` to `scores`, or "other"."""
    forms: dict[Activation, Array] = {"sigmoid": expit(logits)}
    if logits.shape[1] == 1:
        forms["sigmoid_pair"] = expit(np.hstack([-logits, logits]))
    else:
        forms = {"softmax": softmax(logits), "log_softmax": log_softmax(logits), **forms}
    for name, form in forms.items():
        if form.shape == scores.shape and np.allclose(scores, form, 10 * rounding, rounding / 100):
            return name
    return "other"


def _is_centred(scores_at: _ScoresAt) -> bool:
    """Whether one score is cut where its logit is 0: at 0, or else midway along its range."""
    low, middle, high = (scores_at(np.array([logit]))[-1] for logit in (-30.0, 0.0, 30.0))
    cut = 0 if low < 0 < high else 0.5 if low >= 0 and high <= 1 else (low + high) / 2
    return bool(abs(middle - cut) <= (_HALF_ROUNDING if middle > 1 else _ROUNDING) * abs(middle))


def _resolves_near_ties(scores_at: _ScoresAt, logits: Array, runs: Runs) -> bool:
    """Whether the scores rank a row's top two classes rightly, however slightly one leads."""
    for row, gap in zip(logits[:32], tolerance_of(logits, runs.precision), strict=False):
        second, first = row.argsort()[-2:]
        for winner, loser in ((first, second), (second, first)):
            tied = row.copy()
            tied[[winner, loser]] = row[first] + gap, row[first]
            if scores_at(tied).argmax() != winner:
                return False
    return True


def _with_ties(writer: NodeWriter, logits: str, scores: str) -> str:
    """Write logits in which the first of the highest `scores` leads, even where those tie."""
    op, logits = writer.op, writer.op("Flatten", logits)
    wins = op("Hardmax", op("Flatten", writer.as_float(scores)), axis=1)
    top = op("Flatten", op("GlobalMaxPool", op("Reshape", logits, np.array([0, 1, -1]))))
    top = op("Add", top, op("Add", op("Mul", op("Abs", top), np.array(1e-6)), np.array(LEAST_LEAD)))
    return op("Add", op("Mul", wins, top), op("Mul", op("Sub", np.array(1.0), wins), logits))


def _from_one_vs_one(writer: NodeWriter, scores: str, classes: int) -> str:
    """Write the logits of a one-vs-one SVM, as `guard.detection.activations` recovers them."""
    op, leads = writer.op, one_vs_one_leads(classes)
    sides = leads.sum(axis=0)
    won = writer.as_float(op("Greater", scores, np.array(0.0)))
    wins = op("Add", op("MatMul", won, sides), (sides < 0).sum(axis=0).astype(float))
    factor = op("Mul", op("Hardmax", wins), np.array(1 + LOSERS_SHARE))
    closest = op("Abs", op("Min", *(op("MatMul", scores, lead) for lead in leads)))
    closest = op("Add", closest, np.array(LEAST_LEAD))
    return op("Mul", closest, op("Sub", factor, np.array(LOSERS_SHARE)))


def _second(writer: NodeWriter, pair: str) -> str:
    return writer.op("Gather", writer.op("Flatten", pair), np.array([1]), axis=1)


def _are_probabilities(scores: Array) -> bool:
    return not np.any((scores < -_ROUNDING) | (scores > 1 + _ROUNDING))


def _sum_to_one(scores: Array, rounding: float = _ROUNDING) -> bool:
    return scores.min() >= 0 and np.allclose(scores.sum(axis=1), 1, rtol=0, atol=rounding)
