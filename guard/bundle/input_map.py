"""Models that take several inputs. The guard measures and runs them on one batch all the same."""

from dataclasses import dataclass

import numpy as np

from guard.tensors import DTYPES, Array, TensorSpec

ROWS = -1  # In a shape: the number of rows.


@dataclass(frozen=True)
class HeldInput:
    """An input that calibration kept at one value. `value` is None if the model ignores it."""

    name: str
    datatype: str
    shape: tuple[int, ...]
    value: float | None

    def __post_init__(self) -> None:
        if self.datatype not in DTYPES:
            raise ValueError(f"input {self.name!r} has an unknown datatype")

    def filled(self, rows: int) -> Array:
        shape = [rows if size == ROWS else size for size in self.shape]
        return np.full(shape, self.value or 0, DTYPES[self.datatype])


@dataclass(frozen=True)
class InputMap:
    """The inputs that clients send, where they are not just the calibrated one."""

    columns: tuple[str, ...] = ()  # Inputs of shape [rows, 1], which side by side are the batch.
    held: tuple[HeldInput, ...] = ()

    def parts(self, tensor: TensorSpec) -> list[TensorSpec]:
        """The inputs that carry the rows."""
        return [TensorSpec(name, tensor.datatype, (1,)) for name in self.columns] or [tensor]

    def inputs(self, tensor: TensorSpec, batch: Array) -> dict[str, Array]:
        """All that the user's own model takes for this batch, by name."""
        columns = {name: batch[:, number, None] for number, name in enumerate(self.columns)}
        held = {each.name: each.filled(len(batch)) for each in self.held}
        return (columns or {tensor.name: batch}) | held
