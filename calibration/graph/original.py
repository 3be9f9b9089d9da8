"""The user's own model as a black box, which is the reference for the parity check.

A model of XGBoost, LightGBM or scikit-learn has two references: the ONNX graph that we wrote of it,
and its library's own predictions. A bundle does not hold the library, so only the commands that are
given the native model can ask it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx

from calibration.graph.analysis import Tensors
from calibration.memory import stop_if_out_of_memory
from guard.backends.onnx_runtime import open_session
from guard.bundle.decision import DecisionRule
from guard.bundle.manifest import ModelSpec
from guard.detection.activations import recover_logits
from guard.detection.verdicts import as_logits, logit_margin
from guard.errors import GuardError, one_line
from guard.tensors import Array

ROUNDING = 1e-4  # Of a probability, and of a gap between logits. Sums in float32 stay far below.
_VALUES_PER_CALL = 1 << 22
Run = Callable[[Tensors], Tensors]  # From a model's own inputs to its own outputs.


@dataclass(frozen=True)
class Answers:
    """What a library predicts for some rows."""

    probabilities: Array | None  # [rows, classes], where the model has them.
    classes: Array | None = None  # [rows]: class numbers, where the model itself chooses one.

    @classmethod
    def of(cls, probabilities: Array) -> Self:
        """Wrap a booster's probabilities, which for two classes are only those of the second."""
        is_single = probabilities.ndim == 1
        return cls(np.stack([1 - probabilities, probabilities], 1) if is_single else probabilities)


@dataclass(frozen=True)
class Library:
    """The user's model in the library that trained it."""

    name: str
    predict: Callable[[Sequence[Array]], Answers]  # From an array for each of the graph's inputs.
    scores: str  # The graph's output that has its probabilities.

    def check(
        self, spec: ModelSpec, batch: Array, outputs: Callable[[Array], dict[str, Array]], what: str
    ) -> Array:
        """Return the library's decisions on `batch`, and stop unless the graph's `outputs` match.

        A probability may differ by `ROUNDING`, and a class only within rounding of the boundary. No
        flag accepts more. `what` says in the error what the rows are.
        """
        parts = np.array_split(batch, -(-batch.size // _VALUES_PER_CALL))
        found = [self._compare(spec, part, outputs(part)) for part in parts]
        decisions, is_wrong = map(np.concatenate, zip(*found, strict=True))
        if is_wrong.any():
            raise GuardError(
                f"our conversion of the model differs from {self.name}'s own predictions, on "
                f"{is_wrong.sum():,} of {len(batch):,} {what}; train it with more usual settings, "
                "or export it to ONNX yourself and give --reference-column, and please report this"
            )
        return decisions

    def _compare(
        self, spec: ModelSpec, batch: Array, ours: dict[str, Array]
    ) -> tuple[Array, Array]:
        """The library's decisions, and a mask of the rows where the graph differs from it."""
        theirs, rule = self._ask(spec, batch), spec.decision
        logits = as_logits(ours[spec.logits_tensor])
        is_wrong = np.zeros(len(batch), bool)
        decisions = rule.decide(logits)
        if theirs.classes is not None:
            is_clear = logit_margin(logits) > ROUNDING * np.maximum(1, np.abs(logits).max(axis=1))
            is_wrong |= is_clear & (theirs.classes != logits.argmax(axis=1))
        if theirs.probabilities is not None and self.scores in ours:
            is_close = np.isclose(ours[self.scores], theirs.probabilities, 0, ROUNDING)
            is_wrong |= ~is_close.all(axis=1)
        if theirs.classes is not None and _is_highest_class(rule):
            decisions = theirs.classes
        elif theirs.probabilities is not None and spec.activation != "other":
            decisions = rule.decide(
                as_logits(recover_logits(theirs.probabilities, spec.activation))
            )
        return decisions, is_wrong

    def _ask(self, spec: ModelSpec, batch: Array) -> Answers:
        try:
            return self.predict(list(spec.input_map.inputs(spec.input, batch).values()))
        except Exception as error:  # The library's own, or those of the user's steps in it.
            stop_if_out_of_memory(error)
            raise GuardError(
                f"{self.name} fails on rows that were tried ({one_line(error)[:200]}); remove the "
                "rows that the model cannot take, and allow no change that leads to one"
            ) from error


def _is_highest_class(rule: DecisionRule) -> bool:
    return not rule.cutoffs and rule.top_k == 1 and rule.min_confidence is None


@dataclass(frozen=True)
class Original:
    """The user's model, which is opened anew for each use so that it holds no memory between."""

    open: Callable[[], Run]
    batch: int = 1  # The rows that it takes at a time.
    is_joined: bool = False  # It takes our one tensor, as the graph in a bundle does.
    is_module: bool = False  # It is torch's, and gives only its scores.
    library: Library | None = None  # Where the graph is our conversion of a native model.

    def feeds(self, spec: ModelSpec, rows: Array) -> Iterator[Tensors]:
        """Yield the model's own inputs for each row, which is repeated to fill a batch."""
        for row in rows:
            batch = row[None].repeat(self.batch, axis=0)
            yield (
                {spec.input.name: batch}
                if self.is_joined
                else spec.input_map.inputs(spec.input, batch)
            )


def onnx_original(
    proto: onnx.ModelProto, batch: int, takes_batches: bool = True, is_joined: bool = False
) -> Original:
    """Wrap an ONNX model as a black box that returns the outputs for a batch's first row.

    The one change to `proto` is that a ZipMap, which only names columns, becomes an Identity.
    """
    for node in (node for node in proto.graph.node if node.op_type == "ZipMap"):
        node.op_type, node.domain = "Identity", ""
        del node.attribute[:]

    def open_model() -> Run:
        session = open_session(proto.SerializeToString(), threads=1)
        names = [each.name for each in session.get_outputs()]

        def run(feed: Tensors) -> Tensors:
            own = dict(feed)
            if not takes_batches:
                own[next(iter(own))] = next(iter(own.values()))[0]
            found = zip(names, map(_as_array, session.run(None, own)), strict=True)
            return {name: value[:1] if batch > 1 and value.ndim else value for name, value in found}

        return run

    return Original(open_model, batch, is_joined)


def _as_array(output: Array | list[Array]) -> Array:
    """An output as one array. A model with several labels may give a sequence of tensors."""
    if not isinstance(output, list):
        return np.asarray(output)
    return np.hstack([each.reshape(len(each), -1) for each in output] or [np.empty((1, 0))])
