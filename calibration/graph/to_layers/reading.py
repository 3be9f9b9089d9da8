"""Reading a ReLU network as layers for proofs, or saying quickly why it has none.

Dense, convolutional and residual layers are taken, with batch normalisation, average and max
pooling, ReLU, LeakyReLU, PReLU and Clip, and a table's scalers, imputers and encoders. The limits
are `MAX_WEIGHTS`, `MAX_VALUES` and `MAX_CLASSES`, and a model in float16 has no proofs.
"""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from calibration.graph.analysis import ML, MOVES, Tensors, moved_inputs, names, reads
from calibration.graph.encoder.columns import COLUMN_OPERATORS, trace_sources
from calibration.graph.model import MAX_WEIGHTS, ImportedModel
from calibration.graph.ops.registry import Node
from calibration.graph.symbols import move
from calibration.graph.to_layers.levels import ColumnTensor, Levels
from calibration.graph.to_layers.rules import RULES, Site, UnboundedError
from calibration.graph.to_layers.stack import ZERO, Computed, Operand, Stack
from guard.backends.onnx_runtime import runtime_errors
from guard.errors import one_line
from guard.verification.networks.network import Network
from guard.verification.outcome import UnsupportedError

MAX_CLASSES = 1 << 11
MAX_VALUES = 1 << 21  # That one row's pass computes.
_MAX_PROBED_VALUES = 1 << 24
_OPERATORS = MOVES | RULES.keys() | {"Pad"}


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
    builder = _NetworkBuilder(levels, values, probed, sources, spec.input.name)
    for node in nodes:
        try:
            builder.visit(node, core.opset)
        except (UnboundedError, NotImplementedError) as error:
            raise UnsupportedError(f"the model has a {one_line(node.op_type)} {error}") from error
    network = builder.finish(spec.logits_tensor)
    _check_size("values a row", sum(layer.size for layer in network.layers) // 4, MAX_VALUES)
    return network


def _check_scope(imported: ImportedModel, nodes: list[ir.Node], is_table: bool) -> None:
    spec, core = imported.spec, imported.core
    known = _OPERATORS | COLUMN_OPERATORS if is_table else _OPERATORS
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


class _NetworkBuilder:
    """Rewrites a core as layers, node by node, with ONNX Runtime's shapes and constants.

    `values` holds every tensor for a batch of one row, and `probed` for each row of
    `Levels.probes`. `sources` is a table's preprocessing, from `trace_sources`.
    """

    def __init__(
        self,
        levels: Levels,
        values: Tensors,
        probed: Sequence[Tensors],
        sources: Tensors,
        input_name: str,
    ) -> None:
        self._levels = levels
        self._values = values
        self._probed = probed
        self._stack = Stack(levels.encoding.size)
        traced = {name: levels.column_tensor(each) for name, each in sources.items()}
        self._known: dict[str, Computed | ColumnTensor] = {
            n: c for n, c in traced.items() if c is not None
        }
        if not probed:
            ids = self._stack.input.ids.reshape(values[input_name].shape)
            self._known[input_name] = Computed(ids)
        self._unsupported: set[str] = set()  # Other results of a node, such as a pool's indices.

    def visit(self, node: ir.Node, opset: int) -> None:
        """Add the layers for a node that depends on the input. Raises `UnboundedError`."""
        inputs, outputs = names(node.inputs), names(node.outputs)
        if outputs[0] in self._known:
            return
        if self._unsupported.intersection(inputs):
            raise UnboundedError("on a label or an index")
        if node.op_type == "Pad" or moved_inputs(node):
            results = self._move(node, opset)
        elif node.op_type not in RULES:
            raise UnboundedError("on computed values, or on a column that has no categories")
        elif (real := self._values[outputs[0]]).dtype not in (np.float32, np.float64):
            raise UnboundedError(f"that gives {real.dtype}")
        else:
            site = Site(self._stack, Node.of(node, opset), real.shape)
            operands = [self._operand(name) if name else None for name in inputs]
            results = [RULES[node.op_type](site, *operands).ids.reshape(real.shape)]
        self._known.update(zip(outputs, map(Computed, results), strict=False))
        self._unsupported.update(filter(None, outputs[len(results) :]))

    def finish(self, logits: str) -> Network:
        """The network that ends in the tensor `logits`. A single logit z becomes (0, z)."""
        ids = self._computed(logits).ids.ravel()
        pair = np.array([ZERO, *ids]) if len(ids) == 1 else ids
        return Network(self._levels.encoding, self._stack.finish(Computed(pair)))

    def _move(self, node: ir.Node, opset: int) -> list[np.ndarray]:
        """Rearrange the ids for a node that only moves values, by running its operator on them."""
        moved = moved_inputs(node) or names(node.inputs[:1])
        settings = names(node.inputs)[len(moved) :]
        if any(name in self._known for name in settings):
            raise UnboundedError("at places that depend on the input")
        fill = self._values.get([*settings, "", ""][1], node.attributes.get_float("value", 0))
        if node.op_type == "Pad" and np.any(fill):
            raise UnboundedError("with a value other than 0")
        return move(node, opset, [self._computed(name).ids for name in moved], self._values)

    def _operand(self, name: str) -> Operand:
        return self._computed(name) if name in self._known else self._values[name]

    def _computed(self, name: str) -> Computed:
        known = self._known.get(name)
        if known is None:
            return self._stack.constant(self._values[name])
        if isinstance(known, Computed):
            return known
        weight = self._levels.weight(known, name, self._probed)
        return Computed(
            self._stack.dense(self._stack.input, weight).ids.reshape(known.columns.shape)
        )
