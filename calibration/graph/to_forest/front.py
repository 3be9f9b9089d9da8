"""What stands before the trees: which feature each of their inputs comes from, and how."""

from enum import IntEnum
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from calibration.graph.ops.registry import attributes_of
from calibration.graph.to_forest.tracing import elementwise
from guard.tensors import Array
from guard.verification.outcome import UnsupportedError


class Form(IntEnum):
    """How a value depends on its feature, where that is not missing."""

    CONSTANT = 0
    MONOTONE = 1
    ANY = 2


class Source:
    """A value that depends on one feature alone."""

    def __init__(self, feature: int, form: Form, is_whole: bool = False) -> None:
        self.feature = feature
        self.form = form
        self.is_whole = is_whole  # Its feature is, so that a cast to an integer does not overflow.


# In one operand, while the others are constant. Rounding keeps them so.
_MONOTONE = (
    *("Add", "Sub", "Mul", "Div", "Neg", "Min", "Max", "Clip", "Relu", "Floor", "Ceil", "Round"),
    *("Sign", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Scaler", "Binarizer", "Not"),
    *("Imputer", "Cast", "Where"),
)
_ANY_FUNCTION = ("Equal", "And", "Or", "Abs", "LabelEncoder", "CategoryMapper")
_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16)
_INTEGERS = (TensorProto.INT64, TensorProto.INT32)


def through(node: onnx.NodeProto, inputs: list[Array], real: Array) -> Array:
    """A rule for `trace`."""
    attributes = attributes_of(node)
    is_table = node.op_type == "Gather" and not attributes.get("axis") and not _varies(inputs[0])
    if node.op_type == "OneHotEncoder" or is_table:
        codes = elementwise(lambda code: _combined(node, Form.ANY, code), inputs[-1])
        spread = codes.reshape(*codes.shape, *(1,) * (real.ndim - codes.ndim))
        return np.broadcast_to(spread, real.shape)
    if node.op_type not in (*_MONOTONE, *_ANY_FUNCTION, "IsNaN"):
        raise UnsupportedError(f"the operator {node.op_type} stands before the trees")

    def one(*operands: object) -> Source | None:
        return _combined(node, _form(node, attributes, operands), *operands)

    return elementwise(one, *inputs).reshape(real.shape)


def _varies(tensor: Array) -> bool:
    return any(isinstance(each, Source) for each in tensor.flat)


def _combined(node: onnx.NodeProto, form: Form, *operands: object) -> Source | None:
    sources = [each for each in operands if isinstance(each, Source)]
    if len({each.feature for each in sources}) > 1:
        raise UnsupportedError(f"the operator {node.op_type} mixes features before the trees")
    return Source(sources[0].feature, form, sources[0].is_whole) if sources else None


def _form(node: onnx.NodeProto, attributes: dict[str, Any], operands: tuple[object, ...]) -> Form:
    varying = {
        place: each
        for place, each in enumerate(operands)
        if isinstance(each, Source) and each.form > Form.CONSTANT
    }
    if not varying:
        return Form.CONSTANT
    (place, source), *others = varying.items()
    if others or source.form == Form.ANY or node.op_type in _ANY_FUNCTION:
        return Form.ANY
    match node.op_type:
        case "IsNaN":
            return Form.CONSTANT
        case "Div":
            is_monotone = place == 0
        case "Imputer":
            is_monotone = bool(np.isnan(np.float32(attributes.get("replaced_value_float", 0))))
        case "Cast":
            to = attributes["to"]
            is_monotone = to in _FLOATS or (to in _INTEGERS and source.is_whole)
        case _:
            is_monotone = True
    return Form.MONOTONE if is_monotone else Form.ANY
