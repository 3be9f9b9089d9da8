"""What an operator is given, and how it is listed."""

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
    def add(self, name: str) -> Callable[[_F], _F]:
        def register(operator: _F) -> _F:
            self[name] = operator
            return operator

        return register


@dataclass(frozen=True)
class Node:
    attributes: Mapping[str, Any]
    opset: int
    output_count: int

    @classmethod
    def of(cls, node: ir.Node, opset: int) -> Self:
        return cls(attributes_of(node), opset, len(node.outputs))

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def argument(self, name: str, given: Tensor | None, default: Any = None) -> Any:
        """Plain numbers that are an attribute in old opsets and an input in new ones."""
        return self.get(name, default) if given is None else given.tolist()


def from_array(array: Array) -> Tensor:
    with np.errstate(over="ignore"):
        # Torch lacks the narrowest types, such as 4-bit integers.
        kept = array.dtype.kind in "iub"
        return torch.from_numpy(array.astype(array.dtype if kept else np.float32))
