"""What depends on what in an ONNX graph."""

from collections.abc import Iterable, Iterator

import onnx

STANDARD_DOMAINS = ("", "ai.onnx")
_READS_ONLY_SHAPES = ("Shape", "Size", "EyeLike")


def standard_opset(model: onnx.ModelProto) -> int:
    return max((o.version for o in model.opset_import if o.domain in STANDARD_DOMAINS), default=1)


def operator_name(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"


def subgraphs(node: onnx.NodeProto) -> dict[str, onnx.GraphProto]:
    return {each.name: each.g for each in node.attribute if each.HasField("g")}


def with_nested(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """These nodes, and those in their subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node).values():
            yield from with_nested(graph.node)


def reads(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and the tensors that its subgraphs take from around them."""
    names = list(node.input)
    for graph in subgraphs(node).values():
        own = {each.name for each in graph.input} | {each.name for each in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        used = [name for inner in graph.node for name in reads(inner)]
        used += [output.name for output in graph.output]
        names += [name for name in used if name not in own]
    return [name for name in dict.fromkeys(names) if name]


def reads_values(node: onnx.NodeProto) -> list[str]:
    """Of those, the ones that matter by more than their shape or type."""
    if node.op_type in _READS_ONLY_SHAPES:
        return []
    return list(node.input[:1]) if node.op_type == "CastLike" else reads(node)


def ancestors(graph: onnx.GraphProto, outputs: Iterable[str]) -> list[onnx.NodeProto]:
    """The nodes that `outputs` depend on, in the graph's order, which ONNX keeps topological."""
    needed, nodes = set(outputs), []
    for node in reversed(graph.node):
        if not needed.isdisjoint(node.output):
            needed.update(reads(node))
            nodes.append(node)
    return nodes[::-1]


def varying(nodes: Iterable[onnx.NodeProto], sources: Iterable[str]) -> set[str]:
    """The tensors that depend on the values of `sources`."""
    names = set(sources)
    for node in nodes:
        if not names.isdisjoint(reads_values(node)):
            names.update(node.output)
    return names


def branching(nodes: Iterable[onnx.NodeProto], sources: Iterable[str]) -> set[str]:
    """The operators whose course depends on the values of `sources`. A batch takes one course."""
    nodes = list(nodes)
    names = varying(nodes, sources)
    found = set()
    for node in nodes:
        deciding = list(node.input[:2]) if node.op_type in ("If", "Loop") else []
        inner_names = set(names)
        for graph in subgraphs(node).values():
            # A Loop's first two are its count and its condition, and any state may come to vary.
            carried = graph.input[2 if node.op_type == "Loop" else 0 :]
            if not names.isdisjoint(node.output):
                inner_names.update(_floats(carried))
            found |= branching(graph.node, inner_names)
            if node.op_type == "Loop":
                inner_names = varying(graph.node, inner_names)
                deciding += [output.name for output in graph.output[:1]]
        if not inner_names.isdisjoint(deciding):
            found.add(node.op_type)
    return found


def _floats(tensors: Iterable[onnx.ValueInfoProto]) -> list[str]:
    """Counters and flags are left out."""
    counters = (onnx.TensorProto.INT32, onnx.TensorProto.INT64, onnx.TensorProto.BOOL)
    return [each.name for each in tensors if each.type.tensor_type.elem_type not in counters]
