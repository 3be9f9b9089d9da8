"""Reading a ReLU network for proofs, or saying quickly why there are none."""

import math
from collections.abc import Callable, Sequence

import onnx
from onnx import helper, numpy_helper

from calibration.graph.analysis import ancestors, operator_name, standard_opset
from calibration.graph.batching import agree
from calibration.graph.model import ImportedModel
from calibration.graph.to_layers.cells import LOOKUPS, Levels
from calibration.graph.to_layers.rules import RULES, UnboundedError
from calibration.graph.to_layers.sigmoids import around_sigmoids
from calibration.graph.to_layers.walk import MOVES, Walk
from guard.backends.onnx_runtime import open_session
from guard.detection.verdicts import as_logits
from guard.errors import one_line
from guard.tensors import Array
from guard.verification.networks.network import Network
from guard.verification.outcome import UnsupportedError

MAX_WEIGHTS = 1 << 23
MAX_CLASSES = 1 << 11
MAX_VALUES = 1 << 21  # That one row's pass computes.
_MAX_PROBED_VALUES = 1 << 24
_OF_SHAPES = ("Shape", "Size")


def read_network(imported: ImportedModel) -> Network:
    """The model up to its logits, which are checked on the sample. Raises `UnsupportedError`."""
    spec = imported.spec
    nodes = list(imported.proto.graph.node)
    if spec.decision.link == "sigmoid":
        nodes = around_sigmoids(nodes, spec.logits_tensor)
    nodes = ancestors(onnx.GraphProto(node=nodes), [spec.logits_tensor])
    dependent = _dependent(nodes, spec.input.name)
    _check_operators(dependent, imported.preprocessing.table is not None)
    if spec.input.datatype == "FP16":
        raise UnsupportedError("the model computes in float16")
    if (spec.fixed_batch or 1) > 1:
        raise UnsupportedError(f"the model takes only batches of {spec.fixed_batch} rows")
    _check_size("classes", spec.classes, MAX_CLASSES)
    read = {name for node in nodes for name in node.input}
    stored = [tensor for tensor in imported.proto.graph.initializer if tensor.name in read]
    inline = [each.t for node in nodes for each in node.attribute if each.HasField("t")]
    _check_size("weights", sum(math.prod(each.dims) for each in (*stored, *inline)), MAX_WEIGHTS)
    _check_size("values a row", imported.sample.shape[1], MAX_VALUES)

    trace = _tracer(imported, nodes, stored)
    batch = imported.tensor(imported.sample)
    values = trace(batch[0])
    count = sum(values[name].size for node in dependent for name in node.output if name)
    _check_size("values a row", count, MAX_VALUES)
    values |= {tensor.name: numpy_helper.to_array(tensor) for tensor in stored}
    levels = Levels(imported)
    probed = []
    if imported.preprocessing.table is not None:
        _check_size("weights in its encoders", levels.encoding.size**2, MAX_WEIGHTS)
        probes = levels.probes(batch[0])
        _check_size("values over its categories", count * len(probes), _MAX_PROBED_VALUES)
        probed = [trace(probe) for probe in probes]

    walk = Walk(levels, values, probed, spec.input.name)
    for node in dependent:
        try:
            walk.visit(node, standard_opset(imported.proto))
        except (UnboundedError, NotImplementedError) as error:
            raise UnsupportedError(f"the model has a {one_line(node.op_type)} {error}") from error
    network = walk.finish(spec.logits_tensor)
    _check_size("values a row", sum(layer.size for layer in network.layers) // 4, MAX_VALUES)
    _check_logits(network, batch, lambda row: trace(row)[spec.logits_tensor])
    return network


def _dependent(nodes: Sequence[onnx.NodeProto], input_name: str) -> list[onnx.NodeProto]:
    """Those that depend on the input's values."""
    reached, found = {input_name}, []
    for node in nodes:
        has_subgraph = any(each.HasField("g") for each in node.attribute)  # It may read anything.
        if has_subgraph or (reached.intersection(node.input) and node.op_type not in _OF_SHAPES):
            reached.update(filter(None, node.output))
            found.append(node)
    return found


def _check_operators(nodes: Sequence[onnx.NodeProto], is_table: bool) -> None:
    known = {*RULES, *MOVES, *(LOOKUPS if is_table else ())}
    if unknown := {one_line(node.op_type) for node in nodes if operator_name(node) not in known}:
        raise UnsupportedError(
            f"the model uses operators that have no bounds: {', '.join(sorted(unknown))}"
        )


def _check_size(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise UnsupportedError(f"the model has {count:,} {what}, over the limit of {limit:,}")


def _tracer(
    imported: ImportedModel, nodes: Sequence[onnx.NodeProto], stored: Sequence[onnx.TensorProto]
) -> Callable[[Array], dict[str, Array]]:
    """From one row of the model's input, to every tensor on the way to the logits."""
    spec, model = imported.spec, imported.proto
    names = [name for node in nodes for name in node.output if name]
    graph = helper.make_graph(
        nodes,
        "traced",
        [each for each in model.graph.input if each.name == spec.input.name],
        [onnx.ValueInfoProto(name=name) for name in names],
        stored,
    )
    traced = helper.make_model(
        graph, opset_imports=model.opset_import, ir_version=max(4, model.ir_version)
    )
    session = open_session(traced.SerializeToString(), threads=1)

    def trace(row: Array) -> dict[str, Array]:
        feed = {spec.input.name: row[None]}
        try:
            return feed | dict(zip(names, session.run(names, feed), strict=True))
        except Exception as error:  # ONNX Runtime's exceptions share no base class.
            raise UnsupportedError(f"the model fails on a category ({one_line(error)})") from error

    return trace


def _check_logits(network: Network, batch: Array, logits_of: Callable[[Array], Array]) -> None:
    for row in batch:
        encoded = network.encoding.encode(row.ravel())
        if encoded is None:
            continue
        ours = network.evaluate(encoded[:, None]).T
        if not agree(ours, as_logits(logits_of(row)), "FP32"):
            raise UnsupportedError("our copy of the network disagrees with ONNX Runtime")
