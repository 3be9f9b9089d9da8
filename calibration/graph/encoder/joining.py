"""Feeding a table's inputs, each of its own type, from one batch of numbers."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper

from calibration.graph.encoder.lookups import Lookup
from calibration.graph.writer import NodeWriter
from guard.bundle.columns import UNKNOWN_TEXT
from guard.errors import GuardError, quote
from guard.tensors import DATATYPES, TensorSpec

TEXT_OPSET = 9  # The first with Where.


def as_part(tensor: onnx.ValueInfoProto, width: int) -> TensorSpec:
    dtype = helper.tensor_dtype_to_np_dtype(tensor.type.tensor_type.elem_type)
    return TensorSpec(tensor.name, DATATYPES[dtype], (width,))


def known_texts(name: str, lookup: Lookup) -> tuple[str, ...]:
    """To the model, any other text is like `UNKNOWN_TEXT`, since it only looks them up."""
    if lookup.computed_on is not None:
        raise GuardError(
            f"the model reads its input {quote(name)} as free text, by "
            f"{quote(lookup.computed_on)}, and that has no small changes to measure; export it "
            "with categories, or from the text's features on"
        )
    return tuple(sorted(lookup.values - {""}))


def write_part(
    writer: NodeWriter, values: str, part: TensorSpec, texts: Sequence[str] | None
) -> None:
    """The nodes that make the input `part` from its `values` in the batch."""
    if texts is None:
        writer.op("Cast", values, to=helper.np_dtype_to_tensor_dtype(part.dtype))
    else:
        code = writer.op("Cast", values, to=TensorProto.FLOAT)
        unknown = np.array(float(len(texts)))
        present = writer.op("Greater", code, np.array(-np.inf))
        code = writer.op("Where", writer.op("Less", code, np.array(0.0)), unknown, code)
        place = writer.op("Where", present, writer.op("Min", code, unknown), np.array(unknown + 1))
        listed = np.array([*texts, UNKNOWN_TEXT, ""], object)
        writer.op("Gather", listed, writer.op("Cast", place, to=TensorProto.INT64))
    writer.nodes[-1].output[0] = part.name
