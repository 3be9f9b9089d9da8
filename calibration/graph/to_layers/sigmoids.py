"""Linear models that give only probabilities, as scikit-learn's do for several labels.

Their logits are served as log(p) - log(1 - p). That undoes a sigmoid, so proofs go around both.
"""

from collections.abc import Iterator, Mapping, Sequence

import onnx
from onnx import helper

from calibration.graph.head.outputs import LOGITS
from calibration.graph.ops.registry import attributes_of

_WAY_TO_SHARES = ("Cast", "Sub", "Log", "Max")
_REARRANGING = ("Identity", "Reshape", "Flatten", "Squeeze", "Transpose", "Slice", "Gather")
_SUFFIX = "/before_sigmoid"


class _NoSigmoidError(Exception):
    pass


def around_sigmoids(nodes: Sequence[onnx.NodeProto], logits: str) -> list[onnx.NodeProto]:
    """Nodes that give `logits` from what the sigmoids took, or else the same nodes."""
    producers = {name: node for node in nodes for name in node.output}
    shares = logits
    for operator in _WAY_TO_SHARES:
        node = producers.get(shares)
        if node is None or node.op_type != operator or not shares.startswith(LOGITS):
            return list(nodes)
        shares = node.input[0]
    try:
        copies = {node.output[-1]: node for node in _copies(shares, producers)}
    except _NoSigmoidError:
        return list(nodes)
    others = [node for node in nodes if logits not in node.output]
    return [*others, *copies.values(), helper.make_node("Identity", [shares + _SUFFIX], [logits])]


def _copies(name: str, producers: Mapping[str, onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Of the nodes from the sigmoids to the tensor `name`, in order, without the sigmoids."""
    if name not in producers or name != producers[name].output[-1]:
        raise _NoSigmoidError
    node = onnx.NodeProto()
    node.CopyFrom(producers[name])
    node.name = ""
    node.output[:] = [each + _SUFFIX for each in node.output]
    attributes = attributes_of(node)
    if node.op_type == "Sigmoid":
        node.op_type = "Identity"
    elif node.op_type == "LinearClassifier" and attributes.get("post_transform") == "LOGISTIC":
        next(each for each in node.attribute if each.name == "post_transform").s = b"NONE"
    elif node.op_type in (*_REARRANGING, "Concat", "Cast"):
        for place in range(len(node.input) if node.op_type == "Concat" else 1):
            yield from _copies(node.input[place], producers)
            node.input[place] += _SUFFIX
    else:
        raise _NoSigmoidError
    yield node
