"""The writer on which derivative rules put the nodes of the backward pass."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np
from torch import Tensor

from calibration.graph.analysis import Graph
from calibration.graph.lower import BACKWARD_PREFIX
from calibration.graph.to_torch.interpreter import Step
from calibration.graph.writer import NodeWriter
from guard.errors import quote
from guard.tensors import Array

FREE = -1  # The size of an axis that grows with the number of rows.


class NoRuleError(Exception):
    """Raised for a graph that has no backward graph. The message names the obstacle."""


class Tape(NodeWriter):
    """Writes the backward nodes. It knows the forward tensors from runs at two batch sizes."""

    def __init__(
        self, graph: Graph, first: Mapping[str, Tensor], second: Mapping[str, Tensor]
    ) -> None:
        super().__init__(graph, BACKWARD_PREFIX)
        self._first, self._second = first, second

    def shape(self, name: str) -> list[int]:
        """The shape of a forward tensor, with `FREE` for an axis that grows with the rows."""
        pairs = zip(self._first[name].shape, self._second[name].shape, strict=True)
        return [size if size == other else FREE for size, other in pairs]

    def array(self, name: str) -> Array:
        """The value of a forward tensor. Raises `NoRuleError` if it depends on the rows."""
        if not self._first[name].equal(self._second[name]):
            raise NoRuleError(f"a computed {quote(name)} in place of a constant")
        return self._first[name].detach().numpy()

    def equal(self, first: str, second: str) -> str:
        """Write a float mask that is 1 where two tensors are equal, and 0 elsewhere."""
        return self.as_float(self.op("Equal", first, second))

    def is_positive(self, name: str) -> str:
        """Write a step function that, unlike a comparison, keeps ONNX Runtime's blocked layout."""
        return self.op("HardSigmoid", name, alpha=1e30, beta=0.0)

    def reshape_like(self, gradient: str, name: str) -> str:
        return self.op("Reshape", gradient, np.array(self.shape(name), np.int64))

    def unbroadcast(self, gradient: str, wide: list[int], name: str) -> str:
        """Sum a gradient of shape `wide` over the axes along which `name` was broadcast."""
        narrow = self.shape(name)
        if narrow == wide:
            return gradient
        padded = [1] * (len(wide) - len(narrow)) + narrow
        if axes := [axis for axis, size in enumerate(wide) if size != padded[axis]]:
            gradient = self.op("ReduceSum", gradient, np.array(axes))
        return gradient if narrow == padded else self.reshape_like(gradient, name)


# From the gradient at a step's output, to the gradient at its input of that number.
Rule: TypeAlias = Callable[[Tape, Step, int, str], str]
