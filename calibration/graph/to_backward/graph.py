"""Reverse-mode differentiation of an ONNX graph, into another."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
import torch
from onnx import version_converter
from torch import Tensor

from calibration.graph.analysis import Graph
from calibration.graph.precision import to_float32, weights_in_other_floats
from calibration.graph.to_backward.rules import RULES, max_pool, split_gradient
from calibration.graph.to_backward.tape import FREE, NoRuleError, Tape
from calibration.graph.to_torch.interpreter import Interpreter
from guard.backends.heap import trim_heap
from guard.bundle.preprocessing import Preprocessing
from guard.detection.verdicts import PREFIX

ROWS, WEIGHTS = f"{PREFIX}rows", f"{PREFIX}weights"
_OPSET = 18  # The rules read and write operators as they are from here on.
_IR_VERSION = 8


def sharpness_input(number: int) -> str:
    return f"{PREFIX}sharpness_{number}"


class Differentiator:
    """Writes a core's forward and backward graphs, whose input `ROWS` is [N, features].

    The rows are in data units. The graphs compute in float32, at the model's own batch size if that
    is fixed. An operator without a rule raises `NoRuleError`.
    """

    def __init__(
        self, core: Graph, preprocessing: Preprocessing, fixed_batch: int | None = None
    ) -> None:
        if core.opset < _OPSET:
            core = Graph.of(version_converter.convert_version(core.proto(), _OPSET))
        self._core, self._preprocessing = core.copy(), preprocessing
        self._other_floats = weights_in_other_floats(self._core)
        to_float32(self._core)
        self._forward = Interpreter(self._core)
        self._runs = [
            self._trace_shapes(torch.zeros(rows, *preprocessing.row_shape, requires_grad=True))
            for rows in (fixed_batch or 2, fixed_batch or 3)
        ]

    def tensors(self, names: Sequence[str]) -> bytes:
        """The serialised graph from `ROWS` to the model's tensors of these `names`."""
        return _finish(self._tape(), names)

    def gradient(self, softened: Sequence[str] = ()) -> bytes:
        """The serialised graph that gives the logits, and the gradient of their weighted sum.

        Its inputs are `ROWS` and `WEIGHTS` [N, logits]. The Relus whose outputs are `softened` get
        the slope `clip(0.5 + sharpness * input, 0, 1)`, each with a `sharpness_input` [N] of its
        own.
        """
        tape = self._tape(WEIGHTS, *map(sharpness_input, range(len(softened))))
        forward = self._forward
        gradients = {forward.output: tape.reshape_like(WEIGHTS, forward.output)}
        relus = {s.outputs[0]: s.inputs[0] for s in forward.steps if s.op_type == "Relu"}
        for step in reversed(forward.steps):
            if gradients.keys().isdisjoint(step.outputs):
                continue
            if step.op_type not in RULES:
                raise NoRuleError(step.op_type)
            if step.op_type == "Split":
                gradient = split_gradient(
                    tape, step, [gradients.pop(n, None) for n in step.outputs]
                )
            else:
                gradient = gradients.pop(step.outputs[0])
            for index, name in enumerate(step.inputs):
                if not name or not self._runs[0][name].requires_grad:
                    continue
                if step.outputs[0] in softened:
                    slope = _soft_slope(tape, name, softened.index(step.outputs[0]))
                    part = tape.op("Mul", gradient, slope)
                elif step.op_type == "MaxPool" and name in relus and name not in softened:
                    part = max_pool(tape, step, index, gradient, with_relu=True)
                    name = relus[name]
                else:
                    part = RULES[step.op_type](tape, step, index, gradient)
                gradients[name] = (
                    tape.op("Add", gradients[name], part) if name in gradients else part
                )
        std = self._preprocessing.broadcast(self._preprocessing.std)
        result = tape.op("Flatten", tape.op("Mul", gradients[forward.input], np.asarray(1 / std)))
        return _finish(tape, [forward.output, result])

    def _trace_shapes(self, batch: Tensor) -> dict[str, Tensor]:
        """Run the core, and return every tensor. One that has a gradient keeps only its shape."""
        forward = self._forward
        values = {**forward.constants, forward.input: batch}
        last_reader = {name: step for step in forward.steps for name in step.reads}
        # No backward pass follows, so a tensor's memory is free once it has been read.
        with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda saved: saved):
            for step in forward.steps:
                step.run(values)
                values |= {n: _shape_only(values[n]) for n in step.reads if last_reader[n] is step}
        return {name: _shape_only(value) for name, value in values.items()}

    def _tape(self, *inputs: str) -> Tape:
        """A copy of the core to write on, which takes `ROWS` and these inputs."""
        tape, preprocessing = Tape(self._core.copy(), *self._runs), self._preprocessing
        for name in (ROWS, *inputs):
            tape.input(name, ir.DataType.FLOAT)
        batch = tape.op("Reshape", ROWS, np.array([FREE, *preprocessing.row_shape]))
        batch = tape.op("Sub", batch, preprocessing.broadcast(preprocessing.mean))
        batch = tape.op("Div", batch, preprocessing.broadcast(preprocessing.std))
        tape.replace(self._forward.input, batch)
        # A bundle can share a weight only in the type that the model stores it in.
        for name, stored in self._other_floats.items():
            tape.replace(name, tape.op("Cast", ir.tensor(stored), to=ir.DataType.FLOAT))
        tape.sort()
        return tape


def _shape_only(value: Tensor) -> Tensor:
    """A tensor of the same shape that takes no memory, if `value` has a gradient."""
    if not value.requires_grad:
        return value
    return value.new_zeros((), requires_grad=True).expand(value.shape)


def _finish(tape: Tape, outputs: Sequence[str]) -> bytes:
    graph = tape.graph
    graph.model.ir_version = max(_IR_VERSION, graph.model.ir_version)
    for name in outputs:
        graph.values[name].type, graph.values[name].shape = ir.TensorType(ir.DataType.FLOAT), None
    proto = graph.proto(outputs)
    graph.model.graph.initializers.clear()
    for value in graph.values.values():
        value.const_value = None
    trim_heap()  # Serialising takes several times the weights' size.
    content: bytes = proto.SerializeToString()
    return content


def _soft_slope(tape: Tape, name: str, number: int) -> str:
    column = np.array([FREE] + [1] * (len(tape.shape(name)) - 1))
    sharpened = tape.op("Mul", name, tape.op("Reshape", sharpness_input(number), column))
    return tape.op("HardSigmoid", sharpened, alpha=1.0, beta=0.5)
