"""ONNX operators in torch. Each takes its node and its inputs, as the ONNX specification does.

A node that is missing here, or whose form is not implemented, gets its slopes from
`to_torch.surrogate`. Such forms are: training modes; the optional outputs of MaxPool, Dropout,
Attention and LayerNormalization; AveragePool with dilations; Attention with a cache or a window;
ConvTranspose with implied padding; Resize that crops or keeps the aspect ratio; and ScatterND that
does more than add.
"""

from calibration.graph.ops import (
    arithmetic,
    control_flow,
    convolution,
    fourier,
    fused,
    indexing,
    layers,
    recurrent,
    resizing,
    shapes,
    stepwise,
    tabular,
)
from calibration.graph.ops.registry import Operator

OPERATORS: dict[str, Operator] = {
    name: operator
    for group in (
        *(arithmetic, control_flow, fused, indexing, layers, recurrent, resizing),
        *(shapes, fourier, stepwise, tabular, convolution),
    )
    for name, operator in group.operators.items()
}
STEPWISE = frozenset(stepwise.operators)

# The places of the inputs that an operator reads as plain numbers, such as sizes and axes.
PLAIN_INPUTS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("ConstantOfShape", "If"), (0,)),
    **dict.fromkeys(("Reshape", "Squeeze", "Unsqueeze", "Expand", "Tile", "Split"), (1,)),
    **dict.fromkeys(("CumSum", "TopK", "Trilu", "Upsample"), (1,)),
    **dict.fromkeys((name for name in OPERATORS if name.startswith("Reduce")), (1,)),
    **dict.fromkeys(("LSTM", "GRU", "RNN", "com.microsoft.DynamicQuantizeLSTM"), (4,)),
    "DFT": (1, 2),
    "Dropout": (1, 2),
    "Loop": (0, 1),
    "Pad": (1, 2, 3),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
    "STFT": (1, 3),
}
