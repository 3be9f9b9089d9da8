"""Standard operators in place of the convolutions and dense layers of ONNX Runtime's optimiser.

The runtime fuses them again when it loads the model. Meanwhile their Relus can be softened, and
weights that were laid out for one kind of processor run on any.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from calibration.graph.analysis import Graph, attributes_of, names, operator_name
from calibration.graph.writer import NodeWriter
from guard.detection.verdicts import PREFIX
from guard.tensors import Array

_BLOCKED = "com.microsoft.nchwc"  # Its tensors have their channels in blocks, padded with zeros.
_BLOCK_SIZES = (16, 8, 4)  # The file does not say which.
_FUSED = ("com.microsoft.FusedConv", "com.microsoft.FusedGemm")
_PARAMETERS = {"LeakyRelu": ["alpha"], "HardSigmoid": ["alpha", "beta"], "Clip": ["min", "max"]}


def unfused(graph: Graph) -> Iterator[Graph]:
    """Yield rewrites in standard operators, or nothing if the graph has no fused ones.

    The file does not state its block size, so the caller has to test each rewrite's outputs.
    """
    is_blocked = any(node.domain == _BLOCKED for node in graph.nodes)
    if not is_blocked and not any(operator_name(node) in _FUSED for node in graph.nodes):
        return
    for block in _BLOCK_SIZES if is_blocked else [1]:
        try:
            yield _Rewriter(graph.copy(), block).rewritten()
        except (ValueError, LookupError):  # Weights of another block size, or an unknown form.
            continue


class _Rewriter(NodeWriter):
    """Replaces fused nodes. A blocked tensor becomes a plain one with the same padded channels."""

    def __init__(self, graph: Graph, block: int) -> None:
        super().__init__(graph, f"{PREFIX}unfused/")
        self._block = block
        self._blocked: set[str] = set()

    def rewritten(self) -> Graph:
        for node in self.graph.nodes:
            inputs, outputs = names(node.inputs), names(node.outputs)
            takes_blocks = not self._blocked.isdisjoint(inputs)
            if node.domain == _BLOCKED or operator_name(node) in _FUSED:
                self.replace(outputs[0], self._plain(node))
            elif takes_blocks and node.op_type == "Reshape":  # It shows the blocks, to broadcast.
                self.replace(outputs[0], inputs[0])
            if (takes_blocks or node.domain == _BLOCKED) and node.op_type != "ReorderOutput":
                self._blocked.update(outputs)
        self.sort()
        return self.graph

    def _plain(self, node: ir.Node) -> str:
        attributes = attributes_of(node)
        own = {name: v for name, v in attributes.items() if not name.startswith("activation")}
        x, *others = names(node.inputs)
        if node.op_type == "ReorderInput":
            return self._pad_channels(x, bool(own.get("channels_last")))
        if node.op_type == "ReorderOutput":
            x = self.op("Gather", x, np.arange(own["channels"]), axis=1)
            return self.op(
                "Transpose", x, perm=[0, 2, 3, 1] if own.get("channels_last") else [0, 1, 2, 3]
            )
        if node.op_type in ("Conv", "FusedConv"):
            is_plain = node.op_type == "FusedConv"
            kernel = others[0] if is_plain else self._plain_kernel(x, others[0])
            x = self.op("Conv", x, kernel, *others[1:2], **own)
            x = self.op("Add", x, others[2]) if any(others[2:]) else x
        else:
            x = self.op(node.op_type.removeprefix("Fused"), x, *others, **own)
        return self._activate(x, attributes)

    def _pad_channels(self, x: str, channels_last: bool) -> str:
        x = self.op("Transpose", x, perm=[0, 3, 1, 2]) if channels_last else x
        channels = self.op("Gather", self.op("Shape", x), np.array([1]))
        missing = self.op("Mod", self.op("Sub", np.array(0), channels), np.array(self._block))
        pads = self.op("Concat", np.zeros(5, int), missing, np.zeros(2, int), axis=0)
        return self.op("Pad", x, pads)

    def _plain_kernel(self, x: str, name: str) -> Array:
        """Reorder a blocked convolution's weight as [outputs, inputs, height, width]."""
        if (stored := self.graph.constant(name)) is None:
            raise LookupError(name)
        outputs, inputs, *window = stored.shape
        inner = self._block if x in self._blocked and inputs > 1 else 1
        blocks = stored.reshape(-1, inputs // inner, *window, inner, self._block)
        plain: Array = blocks.transpose(0, 5, 1, 4, 2, 3).reshape(outputs, inputs, *window)
        return plain

    def _activate(self, x: str, attributes: dict[str, Any]) -> str:
        if not (kind := attributes.get("activation")):
            return x
        given = dict(
            zip(_PARAMETERS.get(kind, ()), attributes.get("activation_params", ()), strict=False)
        )
        for name, value in attributes.items():
            if name in ("activation_alpha", "activation_beta", "activation_gamma"):
                given[name.removeprefix("activation_")] = value
        if kind == "Clip" and self.graph.opset >= 11:
            return self.op(kind, x, *map(np.array, given.values()))
        return self.op(kind, x, **given)
