"""Reading the model back out of a bundle, without the outputs that were added for its scorer."""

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
    """Wrap the served graph as the parity check's reference, for want of the user's own file."""
    return onnx_original(model.proto, model.spec.fixed_batch or 1, is_joined=True)


def bundled_file(bundle: Bundle, labels: ClassLabels | None) -> OnnxFile:
    """A bundle's model as if it were the user's file, so that its head can be read again.

    `labels` are the class labels of the original's ZipMap, which the bundle's graph has lost.
    """
    spec = bundle.manifest.model
    table = bundle.manifest.preprocessing.table
    proto = _without(bundle, LOGITS).proto()
    graph, tensor = Graph.of(proto), spec.input
    shape = spec.fixed_batch, tensor.row_shape
    lookups = tuple(map(_lookup, table or ()))
    return OnnxFile(
        graph,
        Encoder(
            tensor.name,
            tensor.datatype,
            *shape,
            _with_model_vocabularies(spec.input_map, proto),
            lookups,
        ),
        onnx_original(proto, spec.fixed_batch or 1, is_joined=True),
        spec.weights_sha256,
        declared_labels(graph) or labels,
        takes_missing=table is not None and takes_missing_values(bundle.files[MODEL]),
    )


def _with_model_vocabularies(input_map: InputMap, proto: onnx.ModelProto) -> InputMap:
    """Cut each column's vocabulary back to the strings that the model itself lists.

    A bundle before format version 6 appends the strings that only the data had.
    """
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
    """The bundle's graph without the outputs that its scorer reads, and without `outputs`."""
    graph = Graph.of(onnx.load_model_from_string(bundle.files[MODEL]))
    for name in {FEATURES_TENSOR, *bundle.manifest.activations, *outputs}.intersection(
        graph.outputs
    ):
        NodeWriter(graph, name).remove_output(name)
    return graph


def _lookup(column: Column) -> Lookup:
    """Rebuild a column's `Lookup` from the manifest, since the graph's own inputs are gone."""
    if column.categories is None:
        return Lookup(split=column.split)
    if column.vocabulary is None:
        return Lookup(
            set(column.categories), encoded=True, closed=column.closed, split=column.split
        )
    return Lookup(set(map(column.text, column.categories)), closed=column.closed)
