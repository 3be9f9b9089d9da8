"""ONNX operators in torch. Each takes its node and its inputs, as the ONNX specification does."""

from calibration.graph.ops import (
    arithmetic,
    control,
    fused,
    indexing,
    layers,
    recurrent,
    resizing,
    shapes,
    signals,
    stepwise,
    tabular,
    windows,
)
from calibration.graph.ops.registry import Operator

OPERATORS: dict[str, Operator] = {
    name: operator
    for group in (
        *(arithmetic, control, fused, indexing, layers, recurrent, resizing),
        *(shapes, signals, stepwise, tabular, windows),
    )
    for name, operator in group.operators.items()
}
STEPWISE = frozenset(stepwise.operators)
