"""What follows the trees: the logits as an affine function of the leaves' sums.

A model's logits are often the logs of its probabilities, so a sigmoid or a softmax is carried along
until a log undoes it.
"""

import operator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import onnx
from onnx import TensorProto

from calibration.graph.ops.registry import attributes_of
from calibration.graph.to_forest.tracing import elementwise
from guard.tensors import Array
from guard.verification.outcome import UnsupportedError

_FLOOR = 1e-6  # A probability may be kept above this, which matters at no usable cut-off.
_ARITHMETIC = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul}


@dataclass(frozen=True, eq=False)
class Term:
    """`weights` are on 1 and then on each of the sums. The link is applied to that."""

    weights: Array
    link: Literal["none", "sigmoid", "softmax"] = "none"
    logged: bool = False

    def linked(self, link: Literal["sigmoid", "softmax"]) -> "Term":
        if self.link != "none":
            raise UnsupportedError("one activation follows another after the trees")
        return Term(self.weights, link)


def through(node: onnx.NodeProto, inputs: list[Array], real: Array) -> Array:
    """A rule for `trace`."""
    attributes = attributes_of(node)
    unsupported = UnsupportedError(f"the operator {node.op_type} follows the trees")
    if node.op_type == "Normalizer" and attributes.get("norm") == "L1":
        if _sum_to_one(inputs[0]):
            return inputs[0]
        raise unsupported

    def one(*operands: Any) -> Term:
        term = _apply(node.op_type, attributes, operands)
        if term is None:
            raise unsupported
        return term

    if not all(each.size == 1 or each.shape[-1:] == real.shape[-1:] for each in inputs):
        raise unsupported
    return elementwise(one, *inputs)


def affine_logits(terms: list[Term]) -> Array:
    """[1 + sums, classes], which gives the logits but for a shift that all classes share."""
    weights = np.stack([term.weights for term in terms], axis=1)
    if all(term.link == "none" for term in terms):
        return np.hstack([0 * weights, weights]) if len(terms) == 1 else weights
    if not (all(term.logged for term in terms) and _sum_to_one(np.array([terms], object))):
        raise UnsupportedError("the scores are not the trees' sums, or a softmax of them")
    return weights if terms[0].link == "softmax" else weights * [0, 1]


def _sum_to_one(tensor: Array) -> bool:
    """A softmax, or the two sides of a sigmoid."""
    terms = tensor[0].ravel().tolist()
    links = {getattr(term, "link", None) for term in terms}
    is_pair = links == {"sigmoid"} and len(terms) == 2 and _are_opposite(*terms)
    return is_pair or links == {"softmax"}


def _are_opposite(first: Term, second: Term) -> bool:
    return np.array_equal(first.weights, -second.weights)


def _apply(op: str, attributes: dict[str, Any], operands: tuple[Any, ...]) -> Term | None:
    match op, operands:
        case "Cast", [Term() as term] if attributes["to"] in (
            TensorProto.FLOAT,
            TensorProto.DOUBLE,
        ):
            return term
        case "Sigmoid", [Term() as term]:
            return term.linked("sigmoid")
        case "Softmax", [Term() as term]:
            return term.linked("softmax")
        case "Log", [Term(link="sigmoid" | "softmax", logged=False) as term]:
            return replace(term, logged=True)
        case "Neg", [Term(link="none") as term]:
            return Term(-term.weights)
        case "Max", [Term(link="sigmoid" | "softmax", logged=False) as term, float(floor)]:
            return term if floor <= _FLOOR else None
        case ("Mul" | "Div", [Term() as term, 1]) | ("Mul", [1, Term() as term]):
            return term
        case "Div", [Term(link="none") as term, float(divisor)]:
            return Term(term.weights / divisor)
        case "Sub", [1, Term(link="sigmoid", logged=False) as term]:
            return replace(term, weights=-term.weights)
        case "Sub", [
            Term(link="sigmoid", logged=True) as term,
            Term(link="sigmoid", logged=True) as rest,
        ]:
            return Term(term.weights) if _are_opposite(term, rest) else None
        case "Add" | "Sub" | "Mul", [_, _]:
            return _arithmetic(op, operands)
    return None


def _arithmetic(op: str, operands: tuple[Any, ...]) -> Term | None:
    terms = [each for each in operands if isinstance(each, Term)]
    if not terms or any(term.link != "none" for term in terms) or (op, len(terms)) == ("Mul", 2):
        return None
    one = 1 if op == "Mul" else np.eye(1, len(terms[0].weights))[0]
    values = [each.weights if isinstance(each, Term) else each * one for each in operands]
    return Term(_ARITHMETIC[op](*values))
