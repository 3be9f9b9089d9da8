"""Reading an ONNX file, and finding its input and its logits."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, EncodeError
from onnx import TensorProto

from calibration.models.interpreter import check_operators
from guard.bundle.manifest import Activation
from guard.errors import GuardError, one_line, quote
from guard.verdicts import PREFIX

_FLOATS: dict[int, str] = {
    TensorProto.FLOAT16: "FP16",
    TensorProto.FLOAT: "FP32",
    TensorProto.DOUBLE: "FP64",
}
_ACTIVATIONS: dict[str, Activation] = {
    "Softmax": "softmax",
    "LogSoftmax": "log_softmax",
    "Sigmoid": "sigmoid",
}
_KEEPS_VALUES = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze")
_EXPOSED_LOGITS = f"{PREFIX}logits"
_MAX_BYTES = 2**31 - 1  # Protobuf's limit on one message.


@dataclass(frozen=True)
class OnnxFile:
    """The user's model with its weights inlined, and with its logits among its outputs."""

    proto: onnx.ModelProto
    weights_sha256: str
    input_name: str
    input_datatype: str
    declared_batch: int | None
    declared_row_shape: tuple[int | None, ...]
    output_names: tuple[str, ...]
    scores_output: str
    activation: Activation
    logits_tensor: str


def read_onnx(path: Path) -> OnnxFile:
    return describe(*_load(path))


def describe(proto: onnx.ModelProto, content: bytes) -> OnnxFile:
    """`content` is `proto`, serialised with its weights."""
    graph = proto.graph
    output_names = tuple(output.name for output in graph.output)
    scores = [o.name for o in graph.output if o.type.tensor_type.elem_type in _FLOATS]
    check_operators(graph, scores or output_names)
    _check_outputs(graph, scores)
    tensor = _only_input(graph)
    batch, *row_shape = (d.dim_value if d.dim_value > 0 else None for d in _dims(tensor))
    activation, logits_tensor = _expose_logits(graph, scores[0])
    return OnnxFile(
        proto=proto,
        weights_sha256=hashlib.sha256(content).hexdigest(),
        input_name=tensor.name,
        input_datatype=_FLOATS[tensor.type.tensor_type.elem_type],
        declared_batch=batch,
        declared_row_shape=tuple(row_shape),
        output_names=output_names,
        scores_output=scores[0],
        activation=activation,
        logits_tensor=logits_tensor,
    )


def _load(path: Path) -> tuple[onnx.ModelProto, bytes]:
    too_large = GuardError(f"{path} is over the limit of 2 GiB with its weights; use a smaller one")
    not_onnx = GuardError(f"{path} is damaged, or is not an ONNX model; export it to ONNX again")
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise too_large
        proto = onnx.load_model_from_string(path.read_bytes())
    except OSError as error:
        raise GuardError(f"cannot read {path}: {error.strerror}; give an .onnx file") from error
    except DecodeError as error:
        raise not_onnx from error
    if not _is_whole(proto):
        raise not_onnx
    try:
        onnx.load_external_data_for_model(proto, str(path.resolve().parent))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise GuardError(
            f"cannot read the external weights of {path} ({one_line(error)}); "
            "keep them as plain files beside the model"
        ) from error
    try:
        return proto, proto.SerializeToString(deterministic=True)
    except (EncodeError, ValueError) as error:
        raise too_large from error


def _is_whole(proto: onnx.ModelProto) -> bool:
    """Protobuf parses many damaged files, and hands over a name that is not UTF-8 as bytes."""
    graph = proto.graph
    names = [tensor.name for tensor in (*graph.input, *graph.output)]
    names += (name for node in graph.node for name in (*node.input, *node.output))
    has_parts = graph.node and graph.output and proto.opset_import
    return bool(has_parts) and all(isinstance(name, str) for name in names)


def _only_input(graph: onnx.GraphProto) -> onnx.ValueInfoProto:
    # Old exporters list the weights as inputs too.
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [tensor for tensor in graph.input if tensor.name not in weights]
    if len(inputs) != 1:
        raise GuardError(
            f"the model has the inputs {quote([tensor.name for tensor in inputs])}; "
            "export it with exactly one"
        )
    tensor: onnx.ValueInfoProto = inputs[0]
    if tensor.type.tensor_type.elem_type not in _FLOATS:
        raise GuardError(
            f"the model's input {quote(tensor.name)} is not floating-point, so it has no small "
            "changes to measure; export the model with a float input"
        )
    if len(_dims(tensor)) < 2:
        raise GuardError(
            f"the model's input {quote(tensor.name)} declares no batch axis; "
            "export it with the shape [rows, ...]"
        )
    return tensor


def _dims(tensor: onnx.ValueInfoProto) -> list[onnx.TensorShapeProto.Dimension]:
    return list(tensor.type.tensor_type.shape.dim)


def _check_outputs(graph: onnx.GraphProto, scores: list[str]) -> None:
    if len(scores) != 1:
        raise GuardError(
            f"the model has the floating-point outputs {quote(scores)}; "
            "export it with exactly one, holding the class scores"
        )
    for output in graph.output:
        if output.name.startswith(PREFIX):
            raise GuardError(
                f"the model has an output {quote(output.name)}, but names that start with "
                f"{PREFIX} are the guard's; rename it"
            )


def _expose_logits(graph: onnx.GraphProto, scores: str) -> tuple[Activation, str]:
    """Add an output before a final activation: probabilities saturate, and so hide the margin."""
    producers = {name: node for node in graph.node for name in node.output}
    node = producers.pop(scores, None)
    while node is not None and node.op_type in _KEEPS_VALUES and node.input:
        node = producers.pop(node.input[0], None)
    if node is None or node.op_type not in _ACTIVATIONS or not node.input:
        return "none", scores
    graph.node.append(
        onnx.helper.make_node("Cast", [node.input[0]], [_EXPOSED_LOGITS], to=TensorProto.FLOAT)
    )
    graph.output.append(
        onnx.helper.make_tensor_value_info(_EXPOSED_LOGITS, TensorProto.FLOAT, None)
    )
    return _ACTIVATIONS[node.op_type], _EXPOSED_LOGITS
