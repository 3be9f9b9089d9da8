"""Finding a model's penultimate features, and making them one of its outputs."""

import copy
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import TensorProto, helper

from calibration.graph.analysis import reads
from calibration.graph.batching import BatchedModel, agree
from calibration.graph.precision import precision_of
from calibration.graph.writer import NodeWriter
from guard.backends.onnx_runtime import OnnxGraph
from guard.detection.scorers import FEATURES_TENSOR
from guard.errors import GuardError, quote
from guard.tensors import Array

MAX_FEATURES = 8192
_LAST_LAYERS = ("Gemm", "MatMul", "Conv")


@dataclass(frozen=True)
class Features:
    tensor: str  # Its name in the user's model.
    model: BatchedModel  # With one more output, float32 [N, features].


def find_features(model: BatchedModel, choice: str, sample: Array) -> Features | None:
    """`choice` is auto, none or a tensor's name. `sample` is a batch for the model."""
    if choice == "none":
        return None
    penultimate = _penultimate(model)
    if choice == "auto":
        try:
            return None if penultimate is None else _expose(model, penultimate, sample)
        except GuardError:
            return None  # The logits alone will do.
    try:
        return _expose(model, choice, sample)
    except GuardError as error:
        example = "" if penultimate is None else f", such as {quote(penultimate)}"
        raise GuardError(
            f"--features is {quote(choice)}, but {error}; give auto, none, or the name of a "
            f"tensor with at most {MAX_FEATURES:,} values a row{example}"
        ) from error


def input_as_features(model: BatchedModel, rows: Array, gaps: bool) -> Features | None:
    """For a model with no layers to read, such as trees. `rows` is a batch, to show its spread."""
    name = model.spec.input.name
    known = np.ma.masked_invalid(rows)
    spread = known.std(axis=0, dtype=np.float64).filled(0)
    writer, proto = NodeWriter(f"{FEATURES_TENSOR}/"), copy.deepcopy(model.proto)
    cast = writer.op("Cast", name, to=TensorProto.FLOAT)
    if gaps:  # Each stands at its feature's mean. NaN is greater than nothing.
        present = writer.op("Greater", cast, np.array(-np.inf))
        cast = writer.op("Where", present, cast, known.mean(axis=0).filled(0))
    even = writer.op("Div", cast, np.where(spread > 0, spread, 1))
    proto.graph.node.extend(writer.nodes)
    proto.graph.initializer.extend(writer.constants)
    try:
        return replace(_expose(replace(model, proto=proto), even, rows[:8]), tensor=name)
    except GuardError:
        return None


def _penultimate(model: BatchedModel) -> str | None:
    """What the last layer with weights receives, unless that is the input itself."""
    sources: dict[str, tuple[str, list[str]]] = {model.spec.input.name: ("", [])}
    for node in model.proto.graph.node:
        varying = [name for name in reads(node) if name in sources]
        if varying and node.op_type != "Shape":
            sources.update(dict.fromkeys(node.output, (node.op_type, varying)))
    name = model.spec.logits_tensor
    while name in sources and len(inputs := sources[name][1]) == 1:
        if sources[name][0] in _LAST_LAYERS:
            return None if inputs[0] == model.spec.input.name else inputs[0]
        name = inputs[0]
    return None


def _expose(model: BatchedModel, name: str, sample: Array) -> Features:
    if not name or not any(name in node.output for node in model.proto.graph.node):
        raise GuardError("the model computes no such tensor")
    proto: onnx.ModelProto = copy.deepcopy(model.proto)
    cast = f"{FEATURES_TENSOR}/float32"
    proto.graph.node.append(helper.make_node("Cast", [name], [cast], to=TensorProto.FLOAT))
    proto.graph.node.append(helper.make_node("Flatten", [cast], [FEATURES_TENSOR]))
    proto.graph.output.append(
        helper.make_tensor_value_info(FEATURES_TENSOR, TensorProto.FLOAT, None)
    )
    runtime = OnnxGraph(proto.SerializeToString(), fixed_batch=model.spec.fixed_batch)
    together = runtime.run(sample)[FEATURES_TENSOR]
    apart = np.concatenate([runtime.run(row[None])[FEATURES_TENSOR] for row in sample[:2]])
    if len(together) != len(sample) or not agree(apart, together[:2], precision_of(proto)):
        raise GuardError("that tensor does not have the shape [rows, ...]")
    if together.shape[1] > MAX_FEATURES:
        raise GuardError(f"that tensor has {together.shape[1]:,} values a row")
    return Features(name, BatchedModel(proto, model.spec, runtime))
