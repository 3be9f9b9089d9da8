"""Reading an ONNX file, and finding its input and its logits."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError, EncodeError

from calibration.graph.analysis import STANDARD_DOMAINS
from calibration.graph.encoder.inputs import FLOATS, choose_input, sizes
from calibration.graph.encoder.joining import TEXT_OPSET
from calibration.graph.encoder.lookups import Lookup
from calibration.graph.head.deciding import expose_scores
from calibration.graph.head.outputs import (
    ClassLabels,
    check_output_names,
    choose_output,
    class_labels,
    expose_logits,
    stack_sequences,
    unzip_maps,
)
from calibration.graph.versions import for_the_runtime
from calibration.graph.weights import MAX_BYTES, inline_weights, too_large
from guard.backends.onnx_runtime import takes_missing_values
from guard.bundle.input_map import InputMap
from guard.bundle.manifest import Activation
from guard.errors import GuardError

_ANY_OPSET = 13
_FACTORY = "give package.module:factory, a function of yours that returns the torch module"
_ADVICE = {
    (".pt", ".pth", ".ckpt", ".bin"): f"a pickled one can run code, so {_FACTORY}",
    (".safetensors",): f"for bare weights, {_FACTORY}",
    (".pkl", ".pickle", ".joblib"): "a pickled one can run code, so convert it with skl2onnx",
    (".keras", ".h5", ".pb", ".tflite"): "convert one from TensorFlow with tf2onnx",
}


@dataclass(frozen=True)
class Choice:
    """Which tensors count, where a model has several."""

    input: str | None = None
    output: str | None = None
    hold: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class OnnxFile:
    """The user's model with its weights inlined, one input, and its logits among its outputs."""

    proto: onnx.ModelProto
    weights_sha256: str
    input_name: str
    input_datatype: str
    declared_batch: int | None
    declared_row_shape: tuple[int | None, ...]
    input_map: InputMap
    output_names: tuple[str, ...]
    scores_output: str
    activation: Activation
    logits_tensor: str
    class_labels: ClassLabels | None
    lookups: tuple[Lookup, ...]  # One for each feature, where the rows are flat.
    takes_gaps: bool


def read_onnx(path: Path, choice: Choice) -> OnnxFile:
    advice = next((text for ends, text in _ADVICE.items() if path.suffix.lower() in ends), None)
    not_onnx = GuardError(
        f"{path} is damaged, or is not an ONNX model; {advice or 'export it to ONNX again'}"
    )
    try:
        if path.stat().st_size > MAX_BYTES:
            raise too_large(path)
        proto = onnx.load_model_from_string(path.read_bytes())
    except OSError as error:
        raise GuardError(f"cannot read {path}: {error.strerror}; give an .onnx file") from error
    except DecodeError as error:
        raise not_onnx from error
    if not _is_whole(proto):
        raise not_onnx
    inline_weights(proto, path)
    try:
        return describe(proto, choice)
    except EncodeError as error:
        raise too_large(path) from error


def describe(proto: onnx.ModelProto, choice: Choice) -> OnnxFile:
    """`proto` is edited in place."""
    content = proto.SerializeToString(deterministic=True)
    weights_sha256 = hashlib.sha256(content).hexdigest()
    takes_gaps = takes_missing_values(content)
    del content
    if proto.functions:
        proto = onnx.inliner.inline_local_functions(proto)
    if not any(opset.domain in STANDARD_DOMAINS for opset in proto.opset_import):
        proto.opset_import.add(domain="", version=_ANY_OPSET)  # For the nodes that we add.
    proto = for_the_runtime(proto)

    graph = proto.graph
    check_output_names(graph)
    labels, output_names = class_labels(graph), tuple(output.name for output in graph.output)
    unzip_maps(graph)
    stack_sequences(graph)
    tensor, input_map, lookups = choose_input(graph, choice.input, choice.hold)
    for opset in proto.opset_import if any(t is not None for t in input_map.texts) else ():
        if opset.domain in STANDARD_DOMAINS:
            opset.version = max(opset.version, TEXT_OPSET)
    hidden = expose_scores(graph, choice.output)
    scores = hidden or choose_output(graph, choice.output)
    activation, logits_tensor = expose_logits(graph, scores)
    batch, *row_shape = sizes(tensor)
    return OnnxFile(
        proto=proto,
        weights_sha256=weights_sha256,
        input_name=tensor.name,
        input_datatype=FLOATS[tensor.type.tensor_type.elem_type],
        declared_batch=batch,
        declared_row_shape=tuple(row_shape),
        input_map=input_map,
        output_names=output_names,
        scores_output=scores,
        activation=activation,
        logits_tensor=logits_tensor,
        class_labels=labels,
        lookups=tuple(lookups),
        takes_gaps=takes_gaps and len(row_shape) == 1,
    )


def _is_whole(proto: onnx.ModelProto) -> bool:
    """Protobuf parses many damaged files, and hands over a name that is not UTF-8 as bytes."""
    graph = proto.graph
    names = [tensor.name for tensor in (*graph.input, *graph.output)]
    names += (name for node in graph.node for name in (*node.input, *node.output))
    has_parts = graph.node and graph.output and proto.opset_import
    return bool(has_parts) and all(isinstance(name, str) for name in names)
