"""The node that each operator receives, and the table in which operators are registered."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias, TypeVar

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from calibration.graph.analysis import attributes_of
from guard.tensors import Array

Operator: TypeAlias = Callable[..., Tensor | Sequence[Tensor]]
_F = TypeVar("_F", bound=Operator)


class Registry(dict[str, Operator]):
    """Operators by name. A name outside the standard domain starts with its domain."""

    def add(self, name: str) -> Callable[[_F], _F]:
        def register(operator: _F) -> _F:
            self[name] = operator
            return operator

        return register


@dataclass(frozen=True)
class Node:
    """What an operator needs of its ONNX node, besides the inputs."""

    attributes: Mapping[str, Any]
    opset: int
    output_count: int

    @classmethod
    def of(cls, node: ir.Node, opset: int) -> Self:
        return cls(attributes_of(node), opset, len(node.outputs))

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def argument(self, name: str, given: Tensor | None, default: Any = None) -> Any:
        """Read plain numbers that are an attribute in old opsets and an input in new ones."""
        return self.get(name, default) if given is None else given.tolist()


def from_array(array: Array) -> Tensor:
    """An array as a tensor. Integers and booleans keep their type, and all else is float32."""
    with np.errstate(over="ignore"):
        # Torch lacks the narrowest types, such as 4-bit integers.
        kept = array.dtype.kind in "iub"
        return torch.from_numpy(array.astype(array.dtype if kept else np.float32))
