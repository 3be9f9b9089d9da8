"""Rewriting a graph to take one float input, whose small changes are measured.

- A table's inputs, one for each column or for each block of columns, are joined side by side.
- Whole numbers that are no table, such as uint8 pixels or int16 audio, are taken as floats, and
  move by whole levels.
- An input without a batch axis, such as [3, 224, 224], gets one.
- Every other input is held at the value that `--hold` gives, and a calibration covers only that
  value.

Token ids and free text have no small changes to measure, and are refused.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from calibration.graph.analysis import (
    FLOATS,
    INTEGERS,
    Graph,
    attributes_of,
    moved_inputs,
    names,
    reads_values,
    sizes,
)
from calibration.graph.encoder.joining import as_part, join
from calibration.graph.encoder.lookups import Lookup, trace_columns
from calibration.graph.writer import NodeWriter
from guard.bundle.input_map import ROWS, HeldInput, InputMap
from guard.detection.verdicts import PREFIX
from guard.errors import GuardError, quote
from guard.tensors import DATATYPES, DTYPES

_COLUMN_KINDS = {*FLOATS, *INTEGERS, ir.DataType.BOOL, ir.DataType.STRING}
_KEEPS_AXES = (
    *("Identity", "Cast", "Add", "Sub", "Mul", "Div", "Clip", "Pad", "Resize", "Round"),
    *("QuantizeLinear", "DequantizeLinear", "BatchNormalization"),
)
_WEIGHT_PLACES = {"Conv": 1, "FusedConv": 1, "ConvInteger": 1, "QLinearConv": 3}

Axes = list[int | None]  # For each axis of a tensor, that of the input. None is one that was added.
_BYTES = (ir.DataType.UINT8, ir.DataType.INT8)
_NARROW = (*_BYTES, ir.DataType.UINT16, ir.DataType.INT16)
_WIDE = (ir.DataType.UINT32, *INTEGERS)


@dataclass(frozen=True)
class Encoder:
    """A graph's one input, and how the model's own inputs map onto it."""

    name: str
    datatype: str
    batch: int | None
    row_shape: tuple[int | None, ...]  # None where a size is free.
    input_map: InputMap
    lookups: tuple[Lookup, ...] = ()  # One for each feature, where the rows are flat.
    takes_batches: bool = True  # Otherwise the model's own input is one row.

    def input_map_for(self, row_shape: tuple[int, ...]) -> InputMap:
        """The input map, with each free size as it is in the data."""
        found = self.input_map
        if found.levels is not None:
            found = replace(found, typed=(replace(found.typed[0], row_shape=row_shape),))
        shapes = (
            [n if n >= ROWS else row_shape[ROWS - n - 1] for n in h.shape] for h in found.held
        )
        held = (replace(h, shape=tuple(shape)) for h, shape in zip(found.held, shapes, strict=True))
        return replace(found, held=tuple(held))


def read_encoder(graph: Graph, name: str | None, hold: Mapping[str, float]) -> Encoder:
    """Edit `graph` to take one float input, and return how the model's inputs map onto that.

    `name` chooses the input to measure. Each input in `hold` becomes a constant of that value.
    """
    inputs = {each: graph.values[each] for each in graph.inputs}
    for flag, given in [("--input", name), *(("--hold", each) for each in hold)]:
        if given is not None and given not in inputs:
            raise GuardError(f"{flag} names {quote(given)}; give one of {quote(list(inputs))}")
    chosen = [v for each, v in inputs.items() if each not in hold and name in (None, each)]
    if not chosen:
        raise GuardError("the model has no input left to measure; check --input and --hold")
    writer = NodeWriter(graph, f"{PREFIX}inputs/")
    tensor, input_map, lookups = chosen[0], InputMap(), []
    takes_batches = len(chosen) > 1 or not _lacks_batch_axis(graph, tensor)
    declared = _with_channels(graph, tensor)
    if not takes_batches:
        _add_batch_axis(graph, tensor)
        declared.insert(0, 1)
    if len(chosen) == 1 and _holds_levels(graph, tensor):
        input_map = InputMap(typed=(as_part(tensor),), texts=(None,))
        _take_as_floats(graph, tensor)
    elif _is_table(chosen, lookups := _trace(graph, chosen)):
        tensor, input_map = join(writer, chosen, lookups)
        declared = sizes(tensor)
    elif len(chosen) > 1 and any(each.dtype in FLOATS for each in chosen):
        raise GuardError(
            f"the model has the inputs {quote([each.name for each in chosen])}; choose the one to "
            "measure with --input, and give each other one its value with --hold"
        )
    datatype = _measurable_type(tensor)
    others = [each for each in inputs.values() if each not in chosen]
    held = tuple(_hold(writer, each, tensor, hold.get(str(each.name))) for each in others)
    writer.sort()
    shape = declared[0], tuple(declared[1:])
    input_map = replace(input_map, held=held)
    return Encoder(str(tensor.name), datatype, *shape, input_map, tuple(lookups), takes_batches)


def _trace(graph: Graph, inputs: Sequence[ir.Value]) -> list[Lookup]:
    """What the graph shows of each column, if all inputs have flat rows of a known width."""
    columns: dict[str, range] = {}
    texts: list[bool] = []
    for tensor in inputs:
        if len(shape := sizes(tensor)) != 2 or (width := shape[1]) is None:
            return []
        columns[str(tensor.name)] = range(len(texts), len(texts) + width)
        texts += [tensor.dtype == ir.DataType.STRING] * width
    return trace_columns(graph, columns, texts)


def _is_table(inputs: Sequence[ir.Value], lookups: Sequence[Lookup]) -> bool:
    """Whether the inputs are a table's columns, or blocks of columns with a type each."""
    kinds = {each.dtype for each in inputs}
    if not lookups or not kinds <= _COLUMN_KINDS:
        return False
    if len(inputs) == 1:  # Where each of its values is looked up, they are tokens.
        return kinds <= set(INTEGERS) and not all(lookup.closed for lookup in lookups)
    has_numbers = not kinds.isdisjoint(FLOATS)
    return len(inputs) == len(lookups) or (has_numbers and len(kinds) > 1)


def _measurable_type(tensor: ir.Value) -> str:
    """The protocol's name for the type of an input, which must be floats with a batch axis."""
    if not isinstance(tensor.type, ir.TensorType) or tensor.dtype not in FLOATS:
        raise GuardError(
            f"the model's input {quote(tensor.name)} is not floating-point, nor pixels or a table. "
            "Integers such as token ids, and free text, have no small changes to measure; export "
            "the model with a float input, such as pixels, features or embeddings"
        )
    if len(sizes(tensor)) < 2:
        raise GuardError(
            f"the model's input {quote(tensor.name)} declares no batch axis; "
            "export it with the shape [rows, ...]"
        )
    return FLOATS[tensor.dtype]


def _hold(
    writer: NodeWriter, tensor: ir.Value, measured: ir.Value, value: float | None
) -> HeldInput:
    """Replace an input with a tensor that is filled with `value`.

    A free size follows the `measured` input's axis of the same name, or else of the same place, as
    that of an attention mask does.
    """
    name, shape = str(tensor.name), sizes(tensor)
    is_used = bool(tensor.uses()) or tensor.is_graph_output()
    if is_used and value is None:
        raise GuardError(
            f"the model also takes the input {quote(name)}, and a promise holds for one value of "
            "it only; give the one that you serve with --hold NAME=VALUE"
        )
    has_rows = bool(shape) and shape[0] in (None, sizes(measured)[0])
    theirs = list(measured.shape or ())
    axes = {0: 0} if has_rows else {}
    for axis, size in enumerate(tensor.shape or ()):
        if axis and shape[axis] is None and is_used:
            is_named = isinstance(size, ir.SymbolicDim) and size.value and size in theirs[1:]
            axes[axis] = (
                theirs.index(size, 1) if is_named else axis if len(shape) == len(theirs) else 0
            )
    is_tensor = isinstance(tensor.type, ir.TensorType) and tensor.dtype
    datatype = DATATYPES.get(tensor.dtype.numpy()) if is_tensor and tensor.dtype else None
    if datatype is None or datatype not in DTYPES or any(n and not axes[n] for n in axes):
        raise GuardError(
            f"the model's other input {quote(name)} is not numbers of a shape that the rows tell, "
            "so it cannot be held at one value; export the model without it"
        )
    op, own = writer.op, writer.op("Shape", str(measured.name))
    wanted = [
        op("Gather", own, np.array([axes[axis]])) if axis in axes else np.array([size or 1])
        for axis, size in enumerate(shape)
    ]
    whole = op("Concat", *wanted, axis=0) if wanted else np.empty(0, int)
    writer.replace(
        name, op("Cast", op("Expand", np.array(value or 0.0, float), whole), to=tensor.dtype)
    )
    # Until the data tells, a size below `ROWS` stands for that many axes past the rows'.
    fixed = (ROWS - axes[axis] if axis in axes else size or 1 for axis, size in enumerate(shape))
    return HeldInput(name, datatype, tuple(fixed), value if is_used else None)


def _with_channels(graph: Graph, tensor: ir.Value) -> list[int | None]:
    """An input's declared shape, with free channels taken from the first convolution."""
    shape = sizes(tensor)
    for node, axes in _first_convolutions(graph, tensor):
        weight = names(node.inputs)[_WEIGHT_PLACES[node.op_type]]
        while (source := graph.producer(weight)) and source.op_type in ("DequantizeLinear", "Cast"):
            weight = names(source.inputs)[0]
        if (kernel := graph.constant(weight)) is not None and (axis := axes[1]):
            shape[axis] = shape[axis] or kernel.shape[1] * node.attributes.get_int("group", 1)
    return shape


def _lacks_batch_axis(graph: Graph, tensor: ir.Value) -> bool:
    """Whether the graph takes one image, and adds the batch axis itself."""
    firsts = [axes[0] for _, axes in _first_convolutions(graph, tensor)]
    return sizes(tensor)[:1] != [1] and firsts != [] and set(firsts) == {None}


def _add_batch_axis(graph: Graph, tensor: ir.Value) -> None:
    """Give an input without a batch axis one of size 1."""
    writer, name = NodeWriter(graph, f"{PREFIX}inputs/"), str(tensor.name)
    writer.interpose(name, lambda: writer.op("Gather", name, np.array(0), axis=0))
    tensor.shape = ir.Shape([1, *(tensor.shape or ())])


def _first_convolutions(graph: Graph, tensor: ir.Value) -> Iterator[tuple[ir.Node, Axes]]:
    """Yield each convolution that the input reaches with its axes intact, and their order there."""
    reached: dict[str, Axes] = {str(tensor.name): list(range(len(sizes(tensor))))}
    for node in graph.nodes:
        axes = next((reached[name] for name in reads_values(node) if name in reached), None)
        if axes is None:
            continue
        if node.op_type in _WEIGHT_PLACES and len(axes) > 2:
            yield node, axes
        elif node.op_type in _KEEPS_AXES:
            reached[names(node.outputs)[0]] = axes
        elif node.op_type == "Transpose":
            order = attributes_of(node).get("perm", range(len(axes))[::-1])
            reached[names(node.outputs)[0]] = [axes[n] for n in order if n < len(axes)]
        elif node.op_type == "Unsqueeze":
            given = graph.constant(names(node.inputs)[-1])
            added = np.ravel(attributes_of(node).get("axes", []) if given is None else given)
            axes = list(axes)
            for place in sorted(added % (len(axes) + len(added))):
                axes.insert(place, None)
            reached[names(node.outputs)[0]] = axes


def _holds_levels(graph: Graph, tensor: ir.Value) -> bool:
    """Whether an input holds integer levels of a signal, such as pixels or audio.

    Narrow integers always do. Wide ones are a table if their rows are flat, and token ids if the
    graph looks them up.
    """
    if tensor.dtype not in _WIDE or len(tensor.shape or ()) <= 2:
        return tensor.dtype in _NARROW
    return all(node.op_type != "Gather" for node in _follow_integers(graph, str(tensor.name))[1])


def _take_as_floats(graph: Graph, tensor: ir.Value) -> None:
    """Change an input of integer levels to float32.

    Most graphs only move the numbers and then cast them, so floats do as well. Any other graph gets
    them rounded back to its own type, and an attack then passes through that rounding.
    """
    name, kind = str(tensor.name), tensor.dtype or ir.DataType.INT64
    tensor.type = ir.TensorType(ir.DataType.FLOAT)
    widenings, readers = _follow_integers(graph, name)
    writer = NodeWriter(graph, f"{PREFIX}levels/")
    if not readers:
        for cast in widenings:
            cast.attributes["to"] = ir.AttrInt64("to", ir.DataType.FLOAT)
    elif kind in _BYTES:
        zero = ir.tensor(np.zeros((), kind.numpy()))
        writer.interpose(name, lambda: writer.op("QuantizeLinear", name, np.array(1.0), zero))
    else:
        writer.interpose(name, lambda: writer.op("Cast", writer.op("Round", name), to=kind))


def _follow_integers(graph: Graph, name: str) -> tuple[list[ir.Node], list[ir.Node]]:
    """The casts to wider integers on the way to floats, and the nodes that need whole numbers."""
    whole = {name}
    widenings = []
    readers = []
    for node in graph.nodes:
        read = whole.intersection(reads_values(node))
        to = node.attributes.get_int("to") if node.op_type == "Cast" else None
        if not read or to in FLOATS:
            continue
        if to in _WIDE or read == set(moved_inputs(node)):
            whole.update(names(node.outputs))
            widenings += [node] if to else []
        else:
            readers.append(node)
    return widenings, readers
