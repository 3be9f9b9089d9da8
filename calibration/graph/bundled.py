"""The model in a bundle, as it was before its features were exposed."""

from dataclasses import replace

import onnx

from calibration.graph.batching import BatchedModel
from calibration.graph.encoder.lookups import Lookup
from calibration.graph.head.outputs import ClassLabels, class_labels
from calibration.graph.importing import OnnxFile
from guard.backends.onnx_runtime import OnnxGraph, takes_missing_values
from guard.bundle.columns import Column
from guard.bundle.folder import MODEL, Bundle
from guard.bundle.manifest import ModelSpec
from guard.detection.scorers import FEATURES_TENSOR


def bundled_file(bundle: Bundle, labels: ClassLabels | None) -> OnnxFile:
    """`labels` stand in for those that the graph lost with its ZipMap."""
    spec = bundle.manifest.model
    table = bundle.manifest.preprocessing.table
    proto = onnx.load_model_from_string(bundle.files[MODEL])
    _remove_features(proto.graph)
    return OnnxFile(
        proto=proto,
        weights_sha256=spec.weights_sha256,
        input_name=spec.input.name,
        input_datatype=spec.input.datatype,
        declared_batch=spec.fixed_batch,
        declared_row_shape=spec.input.row_shape,
        input_map=spec.input_map,
        output_names=tuple(output.name for output in spec.outputs),
        scores_output=spec.scores_output,
        activation=spec.activation,
        logits_tensor=spec.logits_tensor,
        class_labels=class_labels(proto.graph) or labels,
        lookups=tuple(map(_lookup, table or ())),
        takes_gaps=table is not None and takes_missing_values(bundle.files[MODEL]),
    )


def already_batched(file: OnnxFile, spec: ModelSpec) -> BatchedModel:
    runtime = OnnxGraph(file.proto.SerializeToString(), fixed_batch=spec.fixed_batch)
    return BatchedModel(file.proto, replace(spec, input_map=file.input_map), runtime)


def _remove_features(graph: onnx.GraphProto) -> None:
    for node in [each for each in graph.node if each.output[0].startswith(FEATURES_TENSOR)]:
        graph.node.remove(node)
    for tensors in (graph.initializer, graph.output):
        for place in reversed(range(len(tensors))):
            if tensors[place].name.startswith(FEATURES_TENSOR):
                del tensors[place]


def _lookup(column: Column) -> Lookup:
    """The graph's own inputs are gone, so the manifest says what was traced from them."""
    if column.categories is None:
        return Lookup()
    if column.texts is None:
        return Lookup(set(column.categories), encoded=True, closed=column.closed)
    return Lookup(set(map(column.text, column.categories)), closed=column.closed)
