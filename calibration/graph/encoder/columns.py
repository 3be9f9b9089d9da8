"""Tracing a table model's preprocessing, as far as each value depends on one column alone.

Scalers, imputers and encoders are never imitated. The trace only finds which column each value
comes from, and how. Proofs then ask ONNX Runtime what the value is.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import numpy as np
import onnx_ir as ir

from calibration.graph.analysis import COMPARISONS, FLOATS, Tensors, attributes_of
from calibration.graph.model import ImportedModel
from calibration.graph.symbols import elementwise, trace
from guard.bundle.columns import Column
from guard.tensors import Array

# Monotone in one operand while the others are constant, even after rounding.
_MONOTONE = COMPARISONS | {
    *("Add", "Sub", "Mul", "Div", "Neg", "Min", "Max", "Clip", "Relu", "Floor", "Ceil", "Round"),
    *("Sign", "Not", "Imputer", "Cast", "Where", "QuantizeLinear", "DequantizeLinear"),
}
_ANY_FUNCTION = {"Equal", "And", "Or", "Abs", "LabelEncoder", "CategoryMapper", "OneHotEncoder"}
COLUMN_OPERATORS = _MONOTONE | _ANY_FUNCTION | {"IsNaN"}
_WHOLE_LIMITS = {ir.DataType.INT32: 2.0**31 - 128, ir.DataType.INT64: 2.0**62}


class Form(IntEnum):
    """How a value depends on its column, where that is not missing."""

    CONSTANT = 0
    SAME = 1
    MONOTONE = 2
    ANY = 3


@dataclass(frozen=True)
class Source:
    """A value that depends on one column alone."""

    column: int
    form: Form
    is_whole: bool = False  # The column holds whole numbers, so a cast to an integer keeps them.
    limit: float = math.inf  # Past this size, such a cast overflows.
    marks_missing: bool = False  # It is 1 where the column is missing, and otherwise 0.


@dataclass(frozen=True)
class Mixed:
    """A value that depends on several columns, or on one in a way that we do not follow."""

    operator: str  # The first that made it so.


def columns_of(imported: ImportedModel) -> tuple[Column, ...]:
    """A `Column` for each value of a row. Where the rows are no table, all are plain numbers."""
    preprocessing = imported.preprocessing
    return preprocessing.table or (Column(),) * math.prod(preprocessing.row_shape)


def trace_sources(imported: ImportedModel, nodes: Iterable[ir.Node], real: Tensors) -> Tensors:
    """A `Source` or a `Mixed` for each value that these nodes compute from the input."""
    name, is_raw = imported.spec.input.name, not imported.preprocessing.normalises
    row = [
        Source(place, Form.SAME, imported.level is not None or (column.integer and is_raw))
        for place, column in enumerate(columns_of(imported))
    ]
    symbols = np.array(row).reshape(imported.spec.input.row_shape)
    given = {name: np.broadcast_to(symbols, real[name].shape)}
    return trace(nodes, imported.core.opset, real, given, _through)


def _through(node: ir.Node, inputs: list[Array], real: Array) -> Array:
    """The rule for `trace` that gives each output value of a node its `Source` or `Mixed`."""
    is_table = node.op_type == "Gather" and not node.attributes.get_int("axis")
    if node.op_type == "OneHotEncoder" or (is_table and not _varies(inputs[0])):
        codes = elementwise(lambda code: _combined(node, Form.ANY, code), inputs[-1])
        spread = codes.reshape(codes.shape + (1,) * (real.ndim - codes.ndim))
        return np.broadcast_to(spread, real.shape)
    if node.op_type not in COLUMN_OPERATORS:
        earlier = (each for tensor in inputs for each in tensor.flat[:1] if isinstance(each, Mixed))
        return np.broadcast_to(np.array(next(earlier, Mixed(node.op_type))), np.shape(real))
    attributes = attributes_of(node)

    def one(*operands: object) -> object:
        return _combined(node, _form(node, attributes, operands), *operands)

    return elementwise(one, *inputs).reshape(real.shape)


def _varies(tensor: Array) -> bool:
    return tensor.dtype == object and any(isinstance(v, Source | Mixed) for v in tensor.flat)


def _combined(node: ir.Node, form: Form, *operands: object) -> Source | Mixed | None:
    """The symbol for a value that a node computes from `operands`, or None if all are constant."""
    sources = [each for each in operands if isinstance(each, Source)]
    mixed = [each for each in operands if isinstance(each, Mixed)]
    if mixed or len({each.column for each in sources}) > 1:
        return mixed[0] if mixed else Mixed(node.op_type)
    if not sources:
        return None
    to: Any = node.attributes.get_int("to") if node.op_type == "Cast" else None
    limit = min(_WHOLE_LIMITS.get(to, math.inf), *(each.limit for each in sources))
    tests_missing = node.op_type == "IsNaN" and sources[0].form == Form.SAME
    marks_missing = tests_missing or (to in FLOATS and sources[0].marks_missing)
    return replace(sources[0], form=form, limit=limit, marks_missing=marks_missing)


def _form(node: ir.Node, attributes: dict[str, Any], operands: tuple[object, ...]) -> Form:
    """How the result of an element-wise node depends on the one column behind its operands."""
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
            return Form.ANY if place else Form.MONOTONE
        case "Where" if place == 2 and getattr(operands[0], "marks_missing", False):
            keeps = True  # An imputer in plain operators, as one in float64 has to be.
        case "Imputer":
            keeps = bool(np.isnan(attributes.get("replaced_value_float", 0)))
        case "Cast":
            if attributes["to"] == ir.DataType.FLOAT16:
                return Form.MONOTONE
            keeps = attributes["to"] in FLOATS or (
                attributes["to"] in _WHOLE_LIMITS and source.is_whole
            )
        case _:
            return Form.MONOTONE
    return source.form if keeps else Form.ANY
