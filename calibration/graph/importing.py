"""Importing an ONNX model, in two steps.

`read_onnx` loads the file and reads its encoder. That comes before the data is read, since the data
must fit the model's input. `import_model` then uses sample rows to read the head and free the batch
size, and returns the graph that a bundle serves.

No classifier is refused for an operator before its logits. Only a file that ONNX Runtime cannot run
is refused, or one whose input or decision cannot be read.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
import onnx_ir as ir
from google.protobuf.message import DecodeError, EncodeError, Message

from calibration.graph.analysis import Graph, Tensors
from calibration.graph.batching import (
    BatchedModel,
    matches_outputs,
    put_rows_first,
    run,
    with_free_batch,
)
from calibration.graph.encoder.inputs import Encoder, read_encoder
from calibration.graph.head.options import DecisionOptions
from calibration.graph.head.outputs import ClassLabels, as_tensors, declared_labels
from calibration.graph.head.probing import Runs
from calibration.graph.head.reading import Head, read_head
from calibration.graph.onnx_file import MAX_BYTES, inline_weights, to_supported_versions, too_large
from calibration.graph.original import Original, onnx_original
from calibration.graph.unfusing import unfused
from calibration.graph.writer import NodeWriter
from guard.backends.onnx_runtime import OnnxGraph, open_session, takes_missing_values
from guard.bundle.manifest import ModelSpec
from guard.detection.verdicts import PREFIX
from guard.errors import GuardError, printable, quote
from guard.tensors import DATATYPES, Array, TensorSpec

_ANY_OPSET = 13
_FACTORY = "give package.module:factory, a function of yours that returns the torch module"
_ADVICE = {
    (".pt", ".pth", ".ckpt", ".bin"): f"a pickled one can run code, so {_FACTORY}",
    (".safetensors",): f"for bare weights, {_FACTORY}",
    (".model",): "save one of XGBoost as .json or .ubj, and one of LightGBM as .txt",
    (".cbm",): "save one of CatBoost as ONNX, and check it with --reference-column",
    (".keras", ".h5", ".pb", ".tflite"): "convert one from TensorFlow with tf2onnx",
}


@dataclass(frozen=True)
class OnnxFile:
    """The user's model with its weights inlined and one input, before its head is read."""

    graph: Graph
    encoder: Encoder
    original: Original
    weights_sha256: str
    class_labels: ClassLabels | None
    takes_missing: bool


def read_onnx(path: Path, measured: str | None, hold: Mapping[str, float]) -> OnnxFile:
    """Load an ONNX file, and give it one input.

    `measured` names the input to measure, and `hold` has a value for each other one.
    """
    advice = next((text for ends, text in _ADVICE.items() if path.suffix.lower() in ends), None)
    not_onnx = GuardError(
        f"{path} is not an ONNX model; {advice}"
        if advice
        else f"{path} is damaged, or is not an ONNX model; export it to ONNX again"
    )
    try:
        if path.stat().st_size > MAX_BYTES:
            raise too_large(path)
        proto = onnx.load_model_from_string(path.read_bytes())
    except OSError as error:
        raise GuardError(
            f"cannot read {path}: {error.strerror}; give an .onnx file, a file of XGBoost or "
            "LightGBM, a folder that MLflow or save_pretrained wrote, or hf:ORG/NAME"
        ) from error
    except DecodeError as error:
        raise not_onnx from error
    if not _is_whole(proto):
        raise not_onnx
    inline_weights(proto, path)
    try:
        return read_proto(proto, measured, hold)
    except EncodeError as error:
        raise too_large(path) from error
    except ir.serde.SerdeError as error:
        raise not_onnx from error


def read_proto(proto: onnx.ModelProto, measured: str | None, hold: Mapping[str, float]) -> OnnxFile:
    """Give a model in memory one input, as `read_onnx` does for a file.

    The hash is taken before any rewrite, and covers the inlined weights.
    """
    content = proto.SerializeToString(deterministic=True)
    weights_sha256 = hashlib.sha256(content).hexdigest()
    takes_missing = takes_missing_values(content)
    del content
    if proto.functions:
        proto = onnx.inliner.inline_local_functions(proto)
    proto = to_supported_versions(proto)
    if all(opset.domain for opset in proto.opset_import):
        proto.opset_import.add(domain="", version=_ANY_OPSET)  # For the nodes that we add.
    open_session(proto.SerializeToString(), threads=1)  # So that only sound graphs are read.
    graph = Graph.of(proto)
    graph.model.graph.sort()
    for name in (name for name in graph.outputs if name.startswith(PREFIX)):
        raise GuardError(
            f"the model has an output {quote(name)}, but names that start with {PREFIX} are the "
            "guard's; rename it"
        )
    labels = declared_labels(graph)
    as_tensors(graph)
    encoder = read_encoder(graph, measured, hold)
    original = onnx_original(proto, encoder.batch or 1, encoder.takes_batches)
    is_flat = len(encoder.row_shape) == 1
    return OnnxFile(graph, encoder, original, weights_sha256, labels, takes_missing and is_flat)


def import_model(
    file: OnnxFile, sample: Array, rows: Array, stated: DecisionOptions
) -> tuple[BatchedModel, Head]:
    """The graph to serve, with its logits and its decision rule. Rows are normalised.

    Each rewrite must give the model's outputs on `sample`, a few rows that differ. The head is
    read on `rows`. Where no rewrite frees the batch size, the graph runs at its own.
    """
    tensor = TensorSpec(file.encoder.name, file.encoder.datatype, sample.shape[1:])
    sample, rows = sample.astype(tensor.dtype), rows.astype(tensor.dtype)
    graph, own_batch = file.graph.copy(), file.encoder.batch or 1
    for name in stated.drop_output:
        if name not in graph.outputs:
            raise GuardError(
                f"--drop-output names {quote(name)}; give one of {quote(graph.outputs)}"
            )
        NodeWriter(graph, PREFIX).remove_output(name)
    shown, unfit = _first_run(graph, own_batch, sample)
    expected = {name: value for name, value in shown.items() if name not in unfit}
    graph = next(
        (g for g in unfused(graph) if matches_outputs(g, own_batch, sample, expected)), graph
    )
    if own_batch > 1 and not unfit and not matches_outputs(graph, own_batch, sample, expected):
        raise GuardError(
            "the model's answer for a row depends on the others in its batch; "
            "export it in eval mode"
        )

    head = read_head(Runs(graph, rows, own_batch), shown, stated)
    graph = head.logits.graph
    if unfit:
        raise GuardError(
            f"the model's outputs {quote(unfit)} are no tensors with a row for each input, so a "
            "reply cannot hold them; export them as such, or if nobody acts on them, give "
            f"--drop-output {printable(','.join(unfit))}"
        )
    if graph.outputs != list(expected):
        expected = run(OnnxGraph(graph.content(), fixed_batch=own_batch), sample)
    free = with_free_batch(graph, own_batch, sample, expected)
    spec = ModelSpec(
        weights_sha256=file.weights_sha256,
        input=tensor,
        outputs=tuple(
            TensorSpec(name, DATATYPES[value.dtype], value.shape[1:])
            for name, value in expected.items()
            if not name.startswith(PREFIX)
        ),
        scores_output=head.scores,
        activation=head.logits.activation,
        logits_tensor=head.logits.tensor,
        classes=head.classes,
        fixed_batch=own_batch if free is None else None,
        input_map=file.encoder.input_map_for(tensor.row_shape),
        decision=head.rule,
    )
    own = head.class_labels or file.class_labels
    return BatchedModel.of(free or graph, spec), replace(head, class_labels=own)


def _first_run(graph: Graph, own_batch: int, sample: Array) -> tuple[Tensors, list[str]]:
    """Run a graph on `sample`, and check that its outputs are repeatable and finite.

    Returns the outputs, and the names of those that are no tensor [rows, ...], which could not be
    split among the requests of a batch.
    """
    runtime = OnnxGraph(graph.content(), fixed_batch=own_batch)
    batches = np.resize(sample, (-(-len(sample) // own_batch), own_batch, *sample.shape[1:]))
    runs = [run(runtime, batch) for batch in batches]
    if put_rows_first(graph, runs[0], own_batch):
        return _first_run(graph, own_batch, sample)
    shown, unfit = dict(runs[0]), []
    for name, again in run(runtime, batches[0]).items():
        is_tensor = isinstance(again, np.ndarray) and again.dtype in DATATYPES and again.size
        if not is_tensor or {each[name].shape for each in runs} != {(own_batch, *again.shape[1:])}:
            unfit.append(name)
            continue
        if not np.array_equal(shown[name], again, equal_nan=again.dtype.kind == "f"):
            raise GuardError("the model answers differently each time; export it in eval mode")
        shown[name] = np.concatenate([each[name] for each in runs])[: len(sample)]
        if again.dtype.kind == "f" and not np.isfinite(shown[name]).all():
            raise GuardError(
                "the model returns NaN or infinity on this data; check --mean and --std, and its "
                "missing values"
            )
    return shown, unfit


def _is_whole(proto: onnx.ModelProto) -> bool:
    """Whether a parsed model has nodes, outputs, opsets and readable names.

    Protobuf parses many damaged files, and hands over a name that is not UTF-8 as bytes.
    """
    has_parts = proto.graph.node and proto.graph.output and proto.opset_import
    return bool(has_parts) and all(map(_has_text_names, (proto.graph, *proto.opset_import)))


def _has_text_names(message: Message) -> bool:
    """Whether the strings in a message are all UTF-8. A doc string that is not gets cleared."""
    for field in message.DESCRIPTOR.fields:
        if field.type not in (field.TYPE_STRING, field.TYPE_MESSAGE):
            continue
        if field.has_presence and not message.HasField(field.name):
            continue
        value = getattr(message, field.name)
        for each in [value] if field.has_presence else value:
            if isinstance(each, bytes) and field.name == "doc_string":
                message.ClearField(field.name)
            elif not (
                isinstance(each, str) or (isinstance(each, Message) and _has_text_names(each))
            ):
                return False
    return True
