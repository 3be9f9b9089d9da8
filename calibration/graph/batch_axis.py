"""Rewrites that give a graph's tensors a free first axis. None is sure to keep its outputs."""

import copy
from collections.abc import Iterator, Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from calibration.graph.analysis import with_nested
from guard.detection.verdicts import PREFIX
from guard.tensors import Array

_INITIAL_STATES = {"RNN": [5], "GRU": [5], "LSTM": [5, 6]}  # Their places among the inputs.


def unsqueeze_outputs(graph: onnx.GraphProto, one_row: Mapping[str, Array]) -> None:
    """Give the rows' axis back to each output that has lost it in `one_row`."""
    for output in graph.output:
        value = one_row[output.name]
        if not isinstance(value, np.ndarray) or value.shape[:1] == (1,):
            continue
        inner = f"{PREFIX}squeezed/{output.name}"
        for node in with_nested(graph.node):
            for names in (node.input, node.output):
                names[:] = [inner if name == output.name else name for name in names]
        shape = np.array([-1, *value.shape], np.int64)
        graph.initializer.append(numpy_helper.from_array(shape, f"{inner}/shape"))
        graph.node.append(helper.make_node("Reshape", [inner, f"{inner}/shape"], [output.name]))
        output.type.tensor_type.ClearField("shape")
    del graph.value_info[:]


def with_a_free_batch(
    model: onnx.ModelProto, input_name: str, own_batch: int
) -> Iterator[onnx.ModelProto]:
    proto = copy.deepcopy(model)
    graph = proto.graph
    del graph.value_info[:]  # Inner shapes, recorded for the old batch size.
    for tensor in (*(t for t in graph.input if t.name == input_name), *graph.output):
        for first in tensor.type.tensor_type.shape.dim[:1]:
            first.dim_param = "rows"
    yield proto
    _drop_zero_states(graph)
    yield _free_reshapes(proto, input_name, own_batch)


def _constants(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    found = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            found[node.output[0]] = node.attribute[0].t
    return found


def _drop_zero_states(graph: onnx.GraphProto) -> None:
    """A recurrent layer starts from zeros without them too, and then at any batch size."""
    constants = _constants(graph)
    for node in graph.node:
        for place in _INITIAL_STATES.get(node.op_type, ()):
            state = constants.get(node.input[place]) if place < len(node.input) else None
            if state is not None and not numpy_helper.to_array(state).any():
                node.input[place] = ""


def _free_reshapes(proto: onnx.ModelProto, input_name: str, own_batch: int) -> onnx.ModelProto:
    """Let each Reshape of the rows, to a constant shape with the batch size, infer that size."""
    graph = proto.graph
    constants = _constants(graph)
    from_input = {input_name}
    for node in graph.node:
        if from_input.isdisjoint(node.input):
            continue
        from_input.update(node.output)
        if node.op_type != "Reshape" or node.input[-1] not in constants:
            continue
        shape = numpy_helper.to_array(constants[node.input[1]]).copy()
        # A recurrent layer's output has the steps first, and the rows second.
        places = [place for place, size in enumerate(shape[:2].tolist()) if size == own_batch]
        if not places:
            continue
        # Only one size can be inferred; 0 copies the old one.
        shape[places[0]] = 0 if -1 in shape else -1
        del node.attribute[:]  # Its only attribute, allowzero, would turn that off.
        node.input[1] = f"{node.output[0]}/free_shape"  # Other nodes may share the old constant.
        graph.initializer.append(numpy_helper.from_array(shape, node.input[1]))
    return proto
