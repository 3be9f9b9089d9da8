"""What the guard says about each row, and the arithmetic on logits behind it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from guard.tensors import Array, TensorSpec

PREFIX = "guard_"
GUARD_OUTPUTS = (
    TensorSpec("guard_brittle", "BOOL", ()),
    TensorSpec("guard_margin", "FP32", ()),
    TensorSpec("guard_risk", "FP32", ()),
    TensorSpec("guard_logit_margin", "FP32", ()),
    TensorSpec("guard_prediction", "INT64", ()),
)
_FIELDS = {spec.name: spec.name.removeprefix(PREFIX) for spec in GUARD_OUTPUTS}


@dataclass(frozen=True, eq=False)
class Verdicts:
    """One value a row in each array."""

    prediction: NDArray[np.int64]
    """The class."""
    brittle: NDArray[np.bool_]
    """The flag."""
    margin: NDArray[np.float32]
    """The estimated distance to the decision boundary, in data units."""
    risk: NDArray[np.float32]
    """The calibrated probability that the row is brittle."""
    logit_margin: NDArray[np.float32]
    """The top logit minus the runner-up."""
    outputs: Mapping[str, Array]
    """The model's own outputs, by name."""

    def __len__(self) -> int:
        return len(self.prediction)

    def tensors(self) -> dict[str, Array]:
        """Everything, under its name on the wire: the model's outputs, then the guard's."""
        return {**self.outputs, **{name: getattr(self, field) for name, field in _FIELDS.items()}}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Array]) -> Self:
        """The inverse of `tensors`."""
        outputs = {name: tensor for name, tensor in tensors.items() if name not in _FIELDS}
        return cls(outputs=outputs, **{field: tensors[name] for name, field in _FIELDS.items()})


def as_logits(tensor: Array) -> Array:
    """Float32 [N, classes]. A binary model's single logit z stands for the pair (0, z)."""
    logits = tensor.reshape(len(tensor), -1).astype(np.float32, copy=False)
    return np.hstack([np.zeros_like(logits), logits]) if logits.shape[1] == 1 else logits


def logit_margin(logits: Array) -> Array:
    """[N] from [N, classes]."""
    top = np.partition(logits, -2, axis=1)
    gap: Array = top[:, -1] - top[:, -2]
    return gap


def all_flagged(verdicts: Verdicts) -> Verdicts:
    """The same predictions, where no calibration vouches for them."""
    zeros = np.zeros(len(verdicts), np.float32)
    return replace(verdicts, brittle=zeros == 0, margin=zeros, risk=zeros + 1)
