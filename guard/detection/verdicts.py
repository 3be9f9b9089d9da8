"""What the guard says about each row, and the arithmetic on logits behind it.

The docstrings of the fields of `Verdicts` also describe the server's outputs in docs/reference.md.
"""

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
    """The guard's answers for a batch, with one entry for each row in each array.

    Each array is the server's output of the same name with `guard_` in front. `confirmed`,
    `proven`, `example`, `reasons` and `explanation` are set where `predict` is asked for them in
    its `outputs`.
    """

    prediction: NDArray[np.int64]
    """The decision. It is the class, or -1 below --min-confidence, or with --cutoff the number of
    cut-offs exceeded. With --top-k it has the shape [rows, K], with the classes in ascending order,
    and with --multi-label it has the shape [rows, labels], with 0 or 1 for each label."""
    brittle: NDArray[np.bool_]
    """The flag, which is true if the row may be brittle or is uncovered."""
    margin: NDArray[np.float32]
    """The estimated distance to the decision boundary, in data units. Unless the scorer is
    verified, a row is flagged when this is at most the bundle's threshold, which is usually a
    little above eps. It is 0 for an uncovered row, and the largest float32 for a row that --flips
    exempts."""
    risk: NDArray[np.float32]
    """The calibrated probability that the row is brittle. It is 1 for an uncovered row."""
    logit_margin: NDArray[np.float32]
    """The gap in the logits to the nearest other decision. That is the top logit minus the
    runner-up, the K-th minus the next, or the gap to the nearest cut-off or minimum confidence."""
    outputs: Mapping[str, Array]
    """The model's own outputs, by name."""
    uncovered: NDArray[np.bool_]
    """True if the row is flagged because the calibration does not cover it, as with a value out of
    bounds or a stale model."""
    why_uncovered: Array | None = field(default=None, repr=False)
    """Internal: each row's `Reason`, where this process judged them and some are uncovered."""
    confirmed: NDArray[np.bool_] | None = None
    """True if an adversarial example within eps was found, and the served model confirms it. A
    network seeks examples only for flagged rows."""
    proven: NDArray[np.bool_] | None = None
    """True if it is proven that no change within eps alters the decision. A bundle without proofs
    always gives false."""
    example: Array | None = None
    """The input, in the units and layout that were sent, with each confirmed row replaced by its
    adversarial example. For a model with an input for each column, the shape is [rows, columns]. A
    server gives it only with --allow-examples."""
    reasons: Array | None = None
    """For each confirmed row of a table with named columns, a text that names the columns whose
    change flips it, such as 'age, job'. It is empty for other rows. Each of those changes is
    needed, but other columns may flip the row too."""
    explanation: Array | None = None
    """For each confirmed row of a table with named columns, a text with the changes that flip it,
    such as 'age 29 to 30; job fixed to partime'. It is empty for other rows. A server gives it only
    with --allow-examples."""
    found: Array | None = field(default=None, repr=False)
    """Internal: the examples that a table's verified scorer found as it set the flags."""
    logits: Array | None = field(default=None, repr=False)
    """Internal: the logits as [rows, classes], where this process judged the rows."""
    request_id: str | None = None
    """The id of the request that a `Client` sent, as the server's review log has it."""

    def __len__(self) -> int:
        return len(self.prediction)

    def tensors(self) -> dict[str, Array]:
        """Return the model's outputs and then the guard's, under their names in a reply."""
        tensors = {**self.outputs}
        for name, attribute in _ALL_FIELDS:
            if (array := getattr(self, attribute)) is not None:
                tensors[name] = array
        return tensors

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Array]) -> Self:
        """Build verdicts from a reply's arrays by name, which is the inverse of `tensors`."""
        outputs = dict(tensors)
        ours: dict[str, Any] = {attribute: outputs.pop(name) for name, attribute in _FIELDS.items()}
        ours |= {a: outputs.pop(name) for name, a in _OPTIONAL_FIELDS.items() if name in outputs}
        return cls(outputs=outputs, **ours)


def optional_outputs(names: Collection[str], source: str) -> tuple[str, ...]:
    """Check the names of optional outputs, given as a list or as a text with commas."""
    listed = tuple(names.split(",") if isinstance(names, str) else names)
    if unknown := [name for name in listed if name not in OPTIONAL_OUTPUTS]:
        raise GuardError(
            f"{source}: expected names among {list(OPTIONAL_OUTPUTS)}, got {quote(unknown[0])}"
        )
    return listed


def as_logits(tensor: Array) -> Array:
    """Scores as float32 [N, classes]. A binary model's single logit z becomes (0, z)."""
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
    """The top logit minus the runner-up, as [N] from [N, classes]."""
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
