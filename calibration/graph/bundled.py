"""The model in a bundle, as it was before its inner tensors were exposed."""

from dataclasses import replace

import onnx

from calibration.graph.analysis import Graph
from calibration.graph.batching import BatchedModel
from calibration.graph.encoder.inputs import Encoder
from calibration.graph.encoder.lookups import Lookup
from calibration.graph.head.outputs import ClassLabels, declared_labels
from calibration.graph.importing import OnnxFile
from calibration.graph.lower import LOGITS
from calibration.graph.original import Original, onnx_original
from calibration.graph.writer import NodeWriter
from guard.backends.onnx_runtime import takes_missing_values
from guard.bundle.columns import UNKNOWN_TEXT, Column
from guard.bundle.folder import MODEL, Bundle
from guard.bundle.input_map import InputMap
from guard.detection.scorers import FEATURES_TENSOR


def bundled_model(bundle: Bundle) -> BatchedModel:
    """The model as the bundle serves it, under the rule that the bundle stores."""
    return BatchedModel.of(_without(bundle), bundle.manifest.model)


def served_original(model: BatchedModel) -> Original:
    """The graph that is served, as the model of record."""
    return onnx_original(model.proto, model.spec.fixed_batch or 1, is_joined=True)


def bundled_file(bundle: Bundle, labels: ClassLabels | None) -> OnnxFile:
    """The model, to have its head read again. `labels` are those that a ZipMap had."""
    spec = bundle.manifest.model
    table = bundle.manifest.preprocessing.table
    proto = _without(bundle, LOGITS).proto()
    graph, tensor = Graph.of(proto), spec.input
    shape = spec.fixed_batch, tensor.row_shape
    lookups = tuple(map(_lookup, table or ()))
    return OnnxFile(
        graph,
        Encoder(
            tensor.name, tensor.datatype, *shape, _with_own_texts(spec.input_map, proto), lookups
        ),
        onnx_original(proto, spec.fixed_batch or 1, is_joined=True),
        spec.weights_sha256,
        declared_labels(graph) or labels,
        takes_gaps=table is not None and takes_missing_values(bundle.files[MODEL]),
    )


def _with_own_texts(input_map: InputMap, proto: onnx.ModelProto) -> InputMap:
    """Before format version 6, the texts that only the data had followed the model's own."""
    lists = [
        [text.decode(errors="replace") for text in each.string_data]
        for each in proto.graph.initializer
    ]
    vocabularies = [tuple(each[:-2]) for each in lists if each[-2:] == [UNKNOWN_TEXT, ""]]

    def own(texts: tuple[str, ...]) -> tuple[str, ...]:
        return max(
            (each for each in vocabularies if texts[: len(each)] == each), key=len, default=texts
        )

    return replace(input_map, texts=tuple(each and own(each) for each in input_map.texts))


def _without(bundle: Bundle, *outputs: str) -> Graph:
    graph = Graph.of(onnx.load_model_from_string(bundle.files[MODEL]))
    for name in {FEATURES_TENSOR, *bundle.manifest.activations, *outputs}.intersection(
        graph.outputs
    ):
        NodeWriter(graph, name).remove_output(name)
    return graph


def _lookup(column: Column) -> Lookup:
    """The graph's own inputs are gone, so the manifest says what was traced from them."""
    if column.categories is None:
        return Lookup(split=column.split)
    if column.texts is None:
        return Lookup(
            set(column.categories), encoded=True, closed=column.closed, split=column.split
        )
    return Lookup(set(map(column.text, column.categories)), closed=column.closed)
