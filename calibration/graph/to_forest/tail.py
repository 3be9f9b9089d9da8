"""Reading a tree model's tail, which is the nodes between its sums of leaves and its logits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx_ir as ir

from calibration.graph.analysis import Graph, Tensors, names, reads_values
from calibration.graph.ensemble import LEAF, Ensemble, write_outputs
from calibration.graph.head.order_preserving import is_positive
from calibration.graph.model import ImportedModel
from calibration.graph.symbols import trace
from calibration.graph.to_forest import affine, monotone
from calibration.graph.writer import NodeWriter
from guard.detection.verdicts import PREFIX
from guard.tensors import Array
from guard.verification.outcome import UnsupportedError

_SHARED_STEPS = ("LpNormalization", "Sum", "Div", "Add", "Identity")
_SUMS = f"{PREFIX}sums"


@dataclass(frozen=True)
class TailReading:
    """How the logits follow from the ensembles' sums of leaves.

    `matrix` [1 + sums, values] is an affine map of the sums. Its values are the logits, or else the
    inputs of the serialised monotone `graph` that gives them.
    """

    ensembles: Sequence[Ensemble]
    matrix: Array
    graph: bytes | None = None
    directions: Array | None = None  # [logits, the graph's inputs]: 1, -1 or 0.


def read_tail(
    imported: ImportedModel, operators: Sequence[ir.Node], ensembles: Sequence[Ensemble]
) -> TailReading:
    """Read the tail as an affine map, or else as a monotone one. Raises `UnsupportedError`.

    `operators` are the core's tree nodes, and `ensembles` their trees.
    """
    graph, logits = imported.core.copy(), imported.spec.logits_tensor
    writer, rows = NodeWriter(graph, f"{PREFIX}tail/"), imported.spec.fixed_batch or 1
    feed = {graph.inputs[0]: imported.tensor(imported.sample[:1].repeat(rows, axis=0))}
    starts = {}
    for number, (node, trees) in enumerate(zip(operators, ensembles, strict=True)):
        sums = writer.input(f"{_SUMS}/{number}", ir.DataType.FLOAT)
        feed[sums], starts[sums] = np.zeros((rows, len(trees.base)), np.float32), trees
        for name, new in zip(names(node.outputs), write_outputs(writer, trees, sums), strict=True):
            if name:
                writer.replace(name, new)
    writer.sort()
    if logits in graph.varying([graph.inputs[0]]):
        raise UnsupportedError("the logits depend on the input by more than the trees")
    nodes = graph.ancestors([logits])
    real = graph.tracer(feed, nodes)(feed)

    groups = [([name], trees) for name, trees in starts.items()]
    terms, size = _trace_affine(graph, groups, real)
    if (matrix := affine.affine_logits(terms[logits].reshape(rows, -1)[0], size)) is None:
        groups = _with_leaf_tables(graph, starts, real, rows)
        terms, size = _trace_affine(graph, groups, real)
        matrix = affine.affine_logits(terms[logits].reshape(rows, -1)[0], size)
    if matrix is not None:
        return TailReading([trees for _, trees in groups], matrix)
    if imported.spec.fixed_batch:
        raise UnsupportedError("the trees' sums are not the logits, and the batch size is fixed")
    ranks = not imported.spec.decision.cutoffs and imported.spec.decision.min_confidence is None
    end = _before_normalisation(graph, imported.spec.scores_output, real) if ranks else None
    found = _monotone_tail(writer, end or logits, terms, size, feed, real)
    return TailReading([trees for _, trees in groups], *found)


_Group = tuple[list[str], Ensemble]  # Some tensors, and the trees whose sums they are.


def _trace_affine(graph: Graph, groups: Sequence[_Group], real: Tensors) -> tuple[Tensors, int]:
    """Trace each tensor as affine terms. Returns those, and the length of their weights."""
    base = np.concatenate([trees.base for _, trees in groups])
    weights = iter(np.hstack([base[:, None], np.eye(len(base))]))
    symbols = {}
    for tensors, trees in groups:
        own = np.array([affine.Term(next(weights)) for _ in trees.base])
        ends = np.cumsum([real[name].size for name in tensors])[:-1]
        for name, part in zip(tensors, np.split(own, ends), strict=True):
            symbols[name] = np.resize(part, real[name].shape)
    nodes = graph.ancestors(graph.outputs, symbols)
    return trace(nodes, graph.opset, real, symbols, affine.through), 1 + len(base)


def _with_leaf_tables(
    graph: Graph, starts: dict[str, Ensemble], real: Tensors, rows: int
) -> list[_Group]:
    """Fold whatever follows from a single tree alone, such as its vote, into that tree's leaves."""
    owners = {name: {name} for name in starts}
    shared: dict[str, dict[str, None]] = {name: {} for name in starts}
    for node in graph.ancestors(graph.outputs):
        read = [name for name in reads_values(node) if name in owners]
        if every := set().union(*(owners[name] for name in read)):
            owners.update(dict.fromkeys(names(node.outputs), every))
        for name in (name for name in read if len(owners[name]) == 1 < len(every)):
            shared[min(owners[name])][name] = None
    groups = []
    feed = {name: real[name] for name in graph.inputs}
    for start, trees in starts.items():
        tensors = list(shared[start]) or graph.outputs
        are_numbers = all(real[name].dtype.kind in "fi" for name in tensors)
        if len(trees.roots) > 1 or rows > 1 or not are_numbers:
            groups.append(([start], trees))
            continue
        run = graph.function(feed, tensors)
        is_leaf = trees.mode == LEAF
        sums, leaf = np.unique(trees.weights[is_leaf] + trees.base, axis=0, return_inverse=True)
        runs = (run(feed | {start: each[None].astype(np.float32)}) for each in sums)
        table = np.array([np.concatenate([each[n].ravel() for n in tensors]) for each in runs])
        weights = np.zeros((len(is_leaf), table.shape[1]))
        weights[is_leaf] = table[leaf.ravel()]
        if not np.isfinite(weights).all():
            raise UnsupportedError("a leaf leads to a score that is not finite")
        groups.append((tensors, replace(trees, weights=weights, base=np.zeros(len(table.T)))))
    return groups


def _before_normalisation(graph: Graph, name: str, real: Tensors) -> str | None:
    """The scores before they are normalised by a number that a row's classes share, or None."""
    if name not in real or real[name].size < 2:
        return None
    first = None
    while (node := graph.producer(name)) and node.op_type in _SHARED_STEPS:
        source, *others = names(node.inputs)
        are_shared = all(real[each].size == 1 and is_positive(graph, each) for each in others)
        if not are_shared or real[source].shape != real[name].shape:
            break
        name = source
        is_by_row = node.op_type == "LpNormalization" or graph.varying().intersection(others)
        first = name if is_by_row else first
    return first


def _monotone_tail(
    writer: NodeWriter, end: str, terms: Tensors, size: int, feed: Tensors, real: Tensors
) -> tuple[Array, bytes, Array]:
    """Split the tail into an affine part, and a monotone part that ends at the tensor `end`.

    Returns the `matrix`, the `graph` and the `directions` of a `TailReading`.
    """
    graph = writer.graph
    known = {name for name, each in terms.items() if affine.is_affine(each)}
    nodes = graph.ancestors([end], known)
    cut = sorted(known.intersection([end, *(name for n in nodes for name in reads_values(n))]))
    matrix = np.hstack([affine.weights_of(terms[name], size) for name in cut])
    ends = np.cumsum([real[name].size for name in cut])
    places = dict(zip(cut, np.split(np.arange(ends[-1]), ends[:-1]), strict=True))
    symbols = {
        name: np.reshape(
            [monotone.Monotone(frozenset({n})) for n in own.tolist()], real[name].shape
        )
        for name, own in places.items()
    }
    found = trace(nodes, graph.opset, real, symbols, partial(monotone.through, graph))
    directions = np.zeros((max(2, found[end].size), ends[-1]), np.int8)
    for row, value in zip(directions[::-1], found[end].ravel()[::-1], strict=False):
        value = monotone.Monotone() + value
        if not value.up.isdisjoint(value.down):
            cause = f"the operator {value.obstacle}" if value.obstacle else "a sum of scores"
            raise UnsupportedError(f"{cause} follows the trees, and is not shown to be monotone")
        row[list(value.up)], row[list(value.down)] = 1, -1

    doubled = {name: value.repeat(2, axis=0) for name, value in feed.items()}
    for_two = graph.function(doubled, cut)(doubled)
    sums = writer.input(_SUMS, ir.DataType.FLOAT)
    for name, own in places.items():
        shape = real[name].shape
        grown = np.flatnonzero(np.not_equal(shape, for_two[name].shape))
        if len(grown) != 1 or shape[grown[0]] != 1:
            raise UnsupportedError("the trees' sums are laid out with no axis of rows")
        values = writer.op("Gather", sums, own, axis=1)
        values = writer.op("Reshape", values, np.array([-1, *np.delete(shape, grown[0])]))
        order = np.insert(np.arange(1, len(shape)), grown[0], 0).tolist()
        kind = ir.DataType.from_numpy(real[name].dtype)
        writer.replace(name, writer.op("Cast", writer.op("Transpose", values, perm=order), to=kind))
    for name in graph.inputs[:-1]:  # The old ones may still be read for their number of rows.
        value = feed[name]
        like = writer.op("Gather", sums, np.zeros(value.shape[1:], int), axis=1)
        writer.replace(name, writer.op("Cast", like, to=ir.DataType.from_numpy(value.dtype)))
    result = writer.output(end, f"{_SUMS}/logits")
    writer.sort()
    return matrix, graph.content([result]), directions
