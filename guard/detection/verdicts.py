"""What the guard says about each row, and the arithmetic on logits behind it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from guard.bundle.manifest import ModelSpec
from guard.detection.coverage import Reason
from guard.errors import GuardError, quote
from guard.tensors import FLOAT32, Array, TensorSpec

PREFIX = "guard_"
NO_PREDICTION = -1  # Where a sidecar cannot tell the decision. Such a row is always uncovered.
GUARD_OUTPUTS = (
    TensorSpec("guard_brittle", "BOOL", ()),
    TensorSpec("guard_margin", "FP32", ()),
    TensorSpec("guard_risk", "FP32", ()),
    TensorSpec("guard_logit_margin", "FP32", ()),
    TensorSpec("guard_prediction", "INT64", ()),
)
UNCOVERED = "guard_uncovered"
CONFIRMED, PROVEN, EXAMPLE = "guard_confirmed", "guard_proven", "guard_example"
REASONS, EXPLANATION = "guard_reasons", "guard_explanation"
IN_WORDS = (REASONS, EXPLANATION)  # Only a table has them.
OF_EXAMPLES = (EXAMPLE, *IN_WORDS)
VERIFICATION_OUTPUTS = (CONFIRMED, PROVEN, *OF_EXAMPLES)
# A reply has these only where its request names them.
OPTIONAL_OUTPUTS = (UNCOVERED, *VERIFICATION_OUTPUTS)
_OPTIONAL_FIELDS = {name: name.removeprefix(PREFIX) for name in OPTIONAL_OUTPUTS}
_FIELDS = {spec.name: spec.name.removeprefix(PREFIX) for spec in GUARD_OUTPUTS}
_ALL_FIELDS = tuple((_FIELDS | _OPTIONAL_FIELDS).items())


def guard_outputs(model: ModelSpec) -> tuple[TensorSpec, ...]:
    """The guard's outputs in each reply. The decision rule sets the prediction's shape."""
    *others, prediction = GUARD_OUTPUTS
    return *others, replace(prediction, row_shape=model.decision.shape(model.classes))


@dataclass(eq=False)  # Freezing it would cost a lone row 3% of its time.
class Verdicts:
    """The guard's answers for a batch, with one entry for each row in each array."""

    prediction: NDArray[np.int64]
    """The decision: a class, -1 below `min_confidence`, the number of cut-offs exceeded,
    [rows, top_k] of classes in ascending order, or [rows, labels] of 0 and 1."""
    brittle: NDArray[np.bool_]
    """The flag."""
    margin: NDArray[np.float32]
    """The estimated distance to the decision boundary, in data units."""
    risk: NDArray[np.float32]
    """The calibrated probability that the row is brittle."""
    logit_margin: NDArray[np.float32]
    """The least gap to another decision: by default, the top logit minus the runner-up."""
    outputs: Mapping[str, Array]
    """The model's own outputs, by name."""
    uncovered: NDArray[np.bool_]
    """Flagged because the calibration says nothing of the row."""
    why_uncovered: Array | None = field(default=None, repr=False)
    """Internal: each row's `Reason`, where this process judged them and some are uncovered."""
    confirmed: NDArray[np.bool_] | None = None
    """An example within eps changes the model's decision. Set where `outputs` names it."""
    proven: NDArray[np.bool_] | None = None
    """No change within eps alters the decision. Set where `outputs` names it."""
    example: Array | None = None
    """The batch, with each confirmed row replaced by its example. Set where `outputs` names it."""
    reasons: Array | None = None
    """For each confirmed row of a table, the columns that flip it, as "age, job". It is empty for
    other rows. Set where `outputs` names it."""
    explanation: Array | None = None
    """As `reasons`, but with the values, as "age 29 to 30; job fixed to partime"."""
    found: Array | None = field(default=None, repr=False)
    """Internal: the examples that a table's verified scorer found as it set the flags."""
    logits: Array | None = field(default=None, repr=False)
    """Internal: [rows, classes], where this process judged them."""
    request_id: str | None = None
    """The id of the request that a `Client` sent, as the server's review log has it."""

    def __len__(self) -> int:
        return len(self.prediction)

    def tensors(self) -> dict[str, Array]:
        """Everything, under its name on the wire: the model's outputs, then the guard's."""
        tensors = {**self.outputs}
        for name, attribute in _ALL_FIELDS:
            if (array := getattr(self, attribute)) is not None:
                tensors[name] = array
        return tensors

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Array]) -> Self:
        """The inverse of `tensors`."""
        outputs = dict(tensors)
        ours: dict[str, Any] = {attribute: outputs.pop(name) for name, attribute in _FIELDS.items()}
        ours |= {a: outputs.pop(name) for name, a in _OPTIONAL_FIELDS.items() if name in outputs}
        return cls(outputs=outputs, **ours)


def optional_outputs(names: Collection[str], source: str) -> tuple[str, ...]:
    """Checked, from a list or from text with commas."""
    listed = tuple(names.split(",") if isinstance(names, str) else names)
    if unknown := [name for name in listed if name not in OPTIONAL_OUTPUTS]:
        raise GuardError(
            f"{source}: expected names among {list(OPTIONAL_OUTPUTS)}, got {quote(unknown[0])}"
        )
    return listed


def as_logits(tensor: Array) -> Array:
    """Float32 [N, classes]. A binary model's single logit z stands for the pair (0, z)."""
    logits = tensor if tensor.ndim == 2 else tensor.reshape(len(tensor), -1)
    if logits.dtype is not FLOAT32:
        with np.errstate(over="ignore"):
            logits = logits.astype(FLOAT32)
    if logits.shape[1] != 1:
        return logits
    pair = np.zeros((len(logits), 2), FLOAT32)
    pair[:, 1:] = logits
    return pair


def logit_margin(logits: Array) -> Array:
    """[N] from [N, classes]."""
    top = logits if logits.shape[1] == 2 else np.partition(logits, -2, axis=1)
    with np.errstate(all="ignore"):
        gap: Array = np.abs(top[:, -1] - top[:, -2])
    return gap


def with_uncovered(verdicts: Verdicts, reasons: Array | Reason | None) -> Verdicts:
    """Flag each row that has a reason, or all for one reason. A row keeps its first reason."""
    if reasons is None:
        return verdicts
    merged = np.full(len(verdicts), reasons, np.uint8)
    if verdicts.why_uncovered is not None:
        merged = np.where(verdicts.why_uncovered, verdicts.why_uncovered, merged)
    uncovered = merged > 0
    return replace(
        verdicts,
        brittle=verdicts.brittle | uncovered,
        margin=np.where(uncovered, 0, verdicts.margin),
        risk=np.where(uncovered, 1, verdicts.risk),
        uncovered=uncovered,
        why_uncovered=merged,
        confirmed=None if verdicts.confirmed is None else verdicts.confirmed & ~uncovered,
        proven=None if verdicts.proven is None else verdicts.proven & ~uncovered,
    )
