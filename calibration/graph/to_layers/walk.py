"""From node to node of a graph, with ONNX Runtime's values for its shapes and constants."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import torch

from calibration.graph.analysis import operator_name
from calibration.graph.ops import OPERATORS
from calibration.graph.ops.registry import Node
from calibration.graph.to_layers.cells import LOOKUPS, Cells, Levels
from calibration.graph.to_layers.rules import RULES, Site, UnboundedError
from calibration.graph.to_layers.stack import ZERO, Computed, Operand, Stack
from guard.tensors import Array
from guard.verification.networks.network import Network

MOVES = (
    *("Identity", "Dropout", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand"),
    *("Tile", "Slice", "Split", "Gather", "Concat", "Pad", "DepthToSpace", "SpaceToDepth"),
    "ai.onnx.ml.ArrayFeatureExtractor",
)


class Walk:
    """`values` holds every tensor for a batch of one row, and `probed` for each of the probes."""

    def __init__(
        self,
        levels: Levels,
        values: Mapping[str, Array],
        probed: Sequence[Mapping[str, Array]],
        input_name: str,
    ) -> None:
        self._levels = levels
        self._values = values
        self._probed = probed
        self._stack = Stack(levels.encoding.size)
        shape = self._shape(input_name)
        self._known: dict[str, Computed | Cells] = {
            input_name: Cells(np.arange(shape[1])[None])
            if probed
            else Computed(self._stack.input.ids.reshape(shape))
        }
        self._lost: set[str] = set()  # Other results of a node, such as a label.

    def visit(self, proto: onnx.NodeProto, opset: int) -> None:
        """A node that depends on the input. Raises `UnboundedError`."""
        operator, node = operator_name(proto), Node.from_proto(proto, opset)
        if self._lost.intersection(proto.input):
            raise UnboundedError("on a label or an index")
        self._lost.update(filter(None, proto.output))
        inputs = [self._known[name] for name in proto.input if name in self._known]
        cells = [each for each in inputs if isinstance(each, Cells)]
        are_cells = len(cells) == len(inputs)
        is_embedding = operator == "Gather" and proto.input[0] not in self._known
        result = proto.output[operator.endswith("LinearClassifier")]
        if are_cells and (operator in LOOKUPS or (is_embedding and not node.get("axis"))):
            self._know(result, self._levels.look_up(operator, node, cells, self._shape(result)))
        elif operator in MOVES:
            self._move(operator, node, proto, are_cells)
        elif operator not in RULES:
            raise UnboundedError("on computed values")
        elif (dtype := self._values[result].dtype) not in (np.float32, np.float64):
            raise UnboundedError(f"that gives {dtype}")
        else:
            site = Site(self._stack, node, self._shape(result))
            operands = [self._operand(name) if name else None for name in proto.input]
            computed = RULES[operator](site, *operands)
            self._know(result, Computed(computed.ids.reshape(site.shape)))

    def finish(self, logits: str) -> Network:
        ids = self._computed(logits).ids.ravel()
        pair = np.array([ZERO, *ids]) if len(ids) == 1 else ids
        return Network(self._levels.encoding, self._stack.finish(Computed(pair)))

    def _move(self, operator: str, node: Node, proto: onnx.NodeProto, are_cells: bool) -> None:
        """The operator itself rearranges the ids, or the columns."""
        count = len(proto.input) if operator == "Concat" else 1
        moved, settings = proto.input[:count], proto.input[count:]
        if any(name in self._known for name in settings):
            raise UnboundedError("at places that depend on the input")
        arguments = [torch.tensor(self._values[name]) if name else None for name in settings]
        if operator == "Pad":
            fill = self._values.get([*settings, "", ""][1], node.get("value", 0))
            if np.any(fill):
                raise UnboundedError("with a value other than 0")
        as_cells = are_cells and operator != "Pad" and all(name in self._known for name in moved)
        labels = [self._labels(name, as_cells) for name in moved]
        results = OPERATORS[operator](node, *labels, *arguments)
        results = [results] if isinstance(results, torch.Tensor) else results
        for name, result in zip(proto.output, results, strict=False):
            self._know(name, Cells(result.numpy()) if as_cells else Computed(result.numpy()))

    def _labels(self, name: str, as_cells: bool) -> torch.Tensor:
        known = self._known.get(name)
        labels = (
            known.columns if as_cells and isinstance(known, Cells) else self._computed(name).ids
        )
        return torch.tensor(labels.copy())

    def _operand(self, name: str) -> Operand:
        return self._computed(name) if name in self._known else self._values[name]

    def _computed(self, name: str) -> Computed:
        known = self._known.get(name)
        if known is None:
            return self._stack.constant(self._values[name])
        if isinstance(known, Computed):
            return known
        weight = self._levels.weight(known, name, self._probed)
        return Computed(
            self._stack.dense(self._stack.input, weight).ids.reshape(known.columns.shape)
        )

    def _shape(self, name: str) -> tuple[int, ...]:
        shape: tuple[int, ...] = self._values[name].shape
        return shape

    def _know(self, name: str, tensor: Computed | Cells) -> None:
        self._known[name] = tensor
        self._lost.discard(name)
