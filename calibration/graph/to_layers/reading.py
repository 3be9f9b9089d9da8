"""Reading a ReLU network as layers for proofs, or saying quickly why it has none.

Dense, convolutional and residual layers are taken, with batch normalisation, average and max
pooling, ReLU, LeakyReLU, PReLU and Clip, and a table's scalers, imputers and encoders. The limits
are `MAX_WEIGHTS`, `MAX_VALUES` and `MAX_CLASSES`, and a model in float16 has no proofs.
"""

import math

import onnx_ir as ir

from calibration.graph.analysis import ML, Tensors, names, reads
from calibration.graph.encoder.columns import COLUMN_OPERATORS, trace_sources
from calibration.graph.model import MAX_WEIGHTS, ImportedModel
from calibration.graph.to_layers.cells import Levels
from calibration.graph.to_layers.rules import UnboundedError
from calibration.graph.to_layers.walk import OPERATORS, Walk
from guard.backends.onnx_runtime import runtime_errors
from guard.errors import one_line
from guard.verification.networks.network import Network
from guard.verification.outcome import UnsupportedError

MAX_CLASSES = 1 << 11
MAX_VALUES = 1 << 21  # That one row's pass computes.
_MAX_PROBED_VALUES = 1 << 24


def read_network(imported: ImportedModel) -> Network:
    """Read the core as layers. Raises `UnsupportedError` with the reason if it cannot."""
    spec, core = imported.spec, imported.core
    nodes, is_table = core.computing(), imported.preprocessing.table is not None
    _check_scope(imported, nodes, is_table)
    row = imported.tensor(imported.sample[:1])
    trace = core.tracer({spec.input.name: row}, nodes)
    values = trace({spec.input.name: row})
    count = sum(values[name].size for node in nodes for name in names(node.outputs) if name)
    _check_size("values a row", count, MAX_VALUES)
    levels = Levels(imported)
    probed: list[Tensors] = []
    if is_table:
        _check_size("weights in its encoders", levels.encoding.size**2, MAX_WEIGHTS)
        probes = levels.probes(row[0])
        _check_size("values over its categories", count * len(probes), _MAX_PROBED_VALUES)
        try:
            probed = [trace({spec.input.name: probe[None]}) for probe in probes]
        except runtime_errors() as error:
            raise UnsupportedError(f"the model fails on a category ({one_line(error)})") from error

    sources = trace_sources(imported, nodes, values) if is_table else {}
    walk = Walk(levels, values, probed, sources, spec.input.name)
    for node in nodes:
        try:
            walk.visit(node, core.opset)
        except (UnboundedError, NotImplementedError) as error:
            raise UnsupportedError(f"the model has a {one_line(node.op_type)} {error}") from error
    network = walk.finish(spec.logits_tensor)
    _check_size("values a row", sum(layer.size for layer in network.layers) // 4, MAX_VALUES)
    return network


def _check_scope(imported: ImportedModel, nodes: list[ir.Node], is_table: bool) -> None:
    spec, core = imported.spec, imported.core
    known = OPERATORS | COLUMN_OPERATORS if is_table else OPERATORS
    others = (node for node in nodes if node.op_type not in known or node.domain not in ("", ML))
    if unknown := ", ".join(sorted({one_line(node.op_type) for node in others})):
        raise UnsupportedError(f"the model uses operators that have no bounds: {unknown}")
    if spec.input.datatype == "FP16":
        raise UnsupportedError("the model computes in float16")
    if (spec.fixed_batch or 1) > 1:
        raise UnsupportedError(f"the model takes only batches of {spec.fixed_batch} rows")
    _check_size("classes", spec.classes, MAX_CLASSES)
    read = {name for node in core.ancestors(core.outputs) for name in reads(node)}
    stored = (ir.convenience.get_const_tensor(core.values[name]) for name in read)
    weights = sum(math.prod(each.shape.numpy()) for each in stored if each is not None)
    _check_size("weights", weights, MAX_WEIGHTS)
    _check_size("values a row", imported.sample.shape[1], MAX_VALUES)


def _check_size(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise UnsupportedError(f"the model has {count:,} {what}, over the limit of {limit:,}")
