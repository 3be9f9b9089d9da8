"""A float16 or float64 model in float32, which is all that the derivative rules write."""

import copy
from collections.abc import Iterator

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

_OTHER_FLOATS = (TensorProto.FLOAT16, TensorProto.DOUBLE)


def in_float32(model: onnx.ModelProto) -> onnx.ModelProto:
    """Its weights, constants and casts. The declared types of inputs and outputs are left."""
    if not any(_other_floats(model)):
        return model
    model = copy.deepcopy(model)
    for part in list(_other_floats(model)):
        if isinstance(part, TensorProto):
            with np.errstate(over="ignore"):
                values = numpy_helper.to_array(part).astype(np.float32)
            part.CopyFrom(numpy_helper.from_array(values, part.name))
        else:
            part.i = TensorProto.FLOAT
    return model


def precision_of(model: onnx.ModelProto) -> str:
    """FP16 if it computes in that anywhere, and otherwise FP32."""
    kinds = {p.data_type if isinstance(p, TensorProto) else p.i for p in _other_floats(model)}
    kinds.update(tensor.type.tensor_type.elem_type for tensor in model.graph.input)
    return "FP16" if TensorProto.FLOAT16 in kinds else "FP32"


def _other_floats(model: onnx.ModelProto) -> Iterator[TensorProto | onnx.AttributeProto]:
    attributes = [attribute for node in model.graph.node for attribute in node.attribute]
    tensors = [*model.graph.initializer, *(a.t for a in attributes if a.HasField("t"))]
    yield from (tensor for tensor in tensors if tensor.data_type in _OTHER_FLOATS)
    yield from (a for a in attributes if a.name == "to" and a.i in _OTHER_FLOATS)
