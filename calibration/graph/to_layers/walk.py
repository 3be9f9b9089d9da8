"""From node to node of the core, with ONNX Runtime's values for its shapes and constants."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from calibration.graph.analysis import MOVES, Tensors, carried, names
from calibration.graph.ops.registry import Node
from calibration.graph.symbols import move
from calibration.graph.to_layers.cells import Cells, Levels
from calibration.graph.to_layers.rules import RULES, Site, UnboundedError
from calibration.graph.to_layers.stack import ZERO, Computed, Operand, Stack
from guard.verification.networks.network import Network

OPERATORS = MOVES | RULES.keys() | {"Pad"}


class Walk:
    """Rewrites a core as layers, node by node, with ONNX Runtime's shapes and constants.

    `values` holds every tensor for a batch of one row, and `probed` for each row of
    `Levels.probes`. `sources` is a table's preprocessing, from `trace_sources`.
    """

    def __init__(
        self,
        levels: Levels,
        values: Tensors,
        probed: Sequence[Tensors],
        sources: Tensors,
        input_name: str,
    ) -> None:
        self._levels = levels
        self._values = values
        self._probed = probed
        self._stack = Stack(levels.encoding.size)
        cells = {name: levels.cells(each) for name, each in sources.items()}
        self._known: dict[str, Computed | Cells] = {n: c for n, c in cells.items() if c is not None}
        if not probed:
            ids = self._stack.input.ids.reshape(values[input_name].shape)
            self._known[input_name] = Computed(ids)
        self._lost: set[str] = set()  # Other results of a node, such as a pool's indices.

    def visit(self, node: ir.Node, opset: int) -> None:
        """Add the layers for a node that depends on the input. Raises `UnboundedError`."""
        inputs, outputs = names(node.inputs), names(node.outputs)
        if outputs[0] in self._known:
            return
        if self._lost.intersection(inputs):
            raise UnboundedError("on a label or an index")
        if node.op_type == "Pad" or carried(node):
            results = self._move(node, opset)
        elif node.op_type not in RULES:
            raise UnboundedError("on computed values, or on a column that has no categories")
        elif (real := self._values[outputs[0]]).dtype not in (np.float32, np.float64):
            raise UnboundedError(f"that gives {real.dtype}")
        else:
            site = Site(self._stack, Node.of(node, opset), real.shape)
            operands = [self._operand(name) if name else None for name in inputs]
            results = [RULES[node.op_type](site, *operands).ids.reshape(real.shape)]
        self._known.update(zip(outputs, map(Computed, results), strict=False))
        self._lost.update(filter(None, outputs[len(results) :]))

    def finish(self, logits: str) -> Network:
        """The network that ends in the tensor `logits`. A single logit z becomes (0, z)."""
        ids = self._computed(logits).ids.ravel()
        pair = np.array([ZERO, *ids]) if len(ids) == 1 else ids
        return Network(self._levels.encoding, self._stack.finish(Computed(pair)))

    def _move(self, node: ir.Node, opset: int) -> list[np.ndarray]:
        """Rearrange the ids for a node that only moves values, by running its operator on them."""
        moved = carried(node) or names(node.inputs[:1])
        settings = names(node.inputs)[len(moved) :]
        if any(name in self._known for name in settings):
            raise UnboundedError("at places that depend on the input")
        fill = self._values.get([*settings, "", ""][1], node.attributes.get_float("value", 0))
        if node.op_type == "Pad" and np.any(fill):
            raise UnboundedError("with a value other than 0")
        return move(node, opset, [self._computed(name).ids for name in moved], self._values)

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
