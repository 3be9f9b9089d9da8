"""Following each value of a row through a graph, as a symbol."""

import copy
from collections.abc import Callable, Iterable, Mapping

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from calibration.graph.model import ImportedModel
from guard.backends.onnx_runtime import OnnxGraph
from guard.tensors import Array

# They move values without computing on them. The number is of the inputs that hold those.
_MOVING: dict[str, int | None] = {
    **dict.fromkeys(("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"), 1),
    **dict.fromkeys(("Slice", "Split", "Gather", "ArrayFeatureExtractor"), 1),
    **dict.fromkeys(("Concat", "FeatureVectorizer"), None),
}

# From a node, its inputs and the real value of its first output, to the symbols of that output.
Rule = Callable[[onnx.NodeProto, list[Array], Array], Array]


def exposing(
    imported: ImportedModel, nodes: Iterable[onnx.NodeProto], names: Iterable[str]
) -> OnnxGraph:
    """The graph of just these nodes, with these tensors as its outputs."""
    graph = imported.proto.graph
    wanted = dict.fromkeys(filter(None, names))
    outputs = [onnx.ValueInfoProto(name=name) for name in wanted]
    part = onnx.helper.make_graph(list(nodes), graph.name, graph.input, outputs, graph.initializer)
    model = onnx.helper.make_model(
        part, opset_imports=imported.proto.opset_import, ir_version=imported.proto.ir_version
    )
    return OnnxGraph(model.SerializeToString(), fixed_batch=imported.spec.fixed_batch, threads=1)


def real_values(imported: ImportedModel, nodes: list[onnx.NodeProto]) -> dict[str, Array]:
    """Every tensor that the nodes read or write, on one batch of copies of a row."""
    stored = {
        each.name: onnx.numpy_helper.to_array(each) for each in imported.proto.graph.initializer
    }
    batch = imported.tensor(imported.sample[:1].repeat(imported.spec.fixed_batch or 1, axis=0))
    computed = exposing(imported, nodes, (name for node in nodes for name in node.output)).run(
        batch
    )
    return {**stored, **computed, imported.spec.input.name: batch}


def trace(
    model: onnx.ModelProto,
    nodes: Iterable[onnx.NodeProto],
    real: Mapping[str, Array],
    symbols: Mapping[str, Array],
    rule: Rule,
) -> dict[str, Array]:
    """Arrays of objects for all that follows from `symbols`. Other tensors are constants."""
    found = dict(symbols)
    for node in nodes:
        names = [name for name in node.input if name]
        if node.op_type == "Shape" or found.keys().isdisjoint(names):
            continue
        inputs = [found.get(name, real[name]) for name in names]
        carried = names[: _MOVING.get(node.op_type, 0)]
        if carried and found.keys().isdisjoint(names[len(carried) :]):
            moved = _move(model, node, inputs[: len(carried)], inputs[len(carried) :])
            found.update(zip(node.output, moved, strict=True))
        else:
            found[node.output[0]] = rule(node, inputs, real[node.output[0]])
    return found


def elementwise(function: Callable[..., object], *inputs: Array) -> Array:
    return np.asarray(np.frompyfunc(function, len(inputs), 1)(*inputs), object)


def _move(
    model: onnx.ModelProto, node: onnx.NodeProto, carried: list[Array], others: list[Array]
) -> list[Array]:
    """The operator is run on the symbols' numbers."""
    pool = np.concatenate([each.astype(object).ravel() for each in carried])
    numbers = np.split(np.arange(len(pool)), np.cumsum([each.size for each in carried])[:-1])
    inputs = [n.reshape(each.shape) for n, each in zip(numbers, carried, strict=True)] + others
    node = copy.deepcopy(node)
    places = iter(map(str, range(len(inputs))))
    node.input[:] = [name and next(places) for name in node.input]
    opsets = {opset.domain: opset.version for opset in model.opset_import}
    feed = {str(place): each for place, each in enumerate(inputs)}
    outputs = ReferenceEvaluator(node, opsets=opsets).run(None, feed)
    return [pool[np.asarray(each).astype(int)] for each in outputs]
