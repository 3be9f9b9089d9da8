"""Tracing the nodes after the trees, as far as they are an affine function of the leaves' sums.

A model's logits are often the logs of its probabilities, so a sigmoid or a softmax is carried along
until a log undoes it. The symbol of any other value is None.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from calibration.graph.symbols import elementwise, linear
from guard.tensors import Array

_FLOOR = 1e-6  # A probability may be kept above this, which matters at no usable cut-off.


@dataclass(frozen=True, eq=False)
class Term:
    """An affine function of the leaves' sums, perhaps under a link and then a log.

    `weights` holds the intercept, and then a coefficient for each sum.
    """

    weights: Array
    link: Literal["none", "sigmoid", "softmax"] = "none"
    logged: bool = False

    def __add__(self, other: "Term | float") -> "Term":
        if isinstance(other, Term):
            return Term(self.weights + other.weights)
        return Term(self.weights + other * np.eye(1, len(self.weights))[0])

    def __mul__(self, factor: float) -> "Term":
        return Term(self.weights * float(factor))

    __radd__, __rmul__ = __add__, __mul__


def through(node: ir.Node, inputs: list[Array], real: Array) -> Array:
    """The rule for `trace` that gives each output value of a node its `Term`, or None."""
    varying = [each for each in inputs if each.dtype == object]
    if all(map(is_affine, varying)) and (found := linear(node, inputs, real)) is not None:
        return found
    if node.op_type == "Normalizer" and node.attributes.get_string("norm") == "L1":
        if _sum_to_one(inputs[0]):
            return inputs[0]
    elif all(each.size == 1 or each.shape == np.shape(real) for each in inputs):
        return elementwise(lambda *operands: _linked(node, operands), *inputs)
    return np.full(np.shape(real), None)


def is_affine(tensor: Array) -> bool:
    return all(
        each.link == "none" if isinstance(each, Term) else isinstance(each, int | float)
        for each in tensor.flat
    )


def weights_of(tensor: Array, size: int) -> Array:
    """The weights [1 + sums, values] of the affine terms and the constants in a tensor."""
    return np.stack([(Term(np.zeros(size)) + each).weights for each in tensor.flat], axis=1)


def affine_logits(terms: Array, size: int) -> Array | None:
    """The matrix [1 + sums, classes] that gives one row's logits, or None if there is none.

    It may be off by a shift that all classes share.
    """
    if is_affine(terms):
        weights = weights_of(terms, size)
        return np.hstack([0 * weights, weights]) if len(terms) == 1 else weights
    if not all(getattr(term, "logged", False) for term in terms) or not _sum_to_one(terms[None]):
        return None
    weights = np.stack([term.weights for term in terms], axis=1)
    return weights if terms[0].link == "softmax" else weights * [0, 1]


def _sum_to_one(tensor: Array) -> bool:
    """Whether a row is a softmax, or the two sides of a sigmoid."""
    terms = tensor[0].ravel().tolist()
    links = {getattr(term, "link", None) for term in terms}
    is_pair = links == {"sigmoid"} and len(terms) == 2 and _are_opposite(*terms)
    return is_pair or links == {"softmax"}


def _are_opposite(first: Term, second: Term) -> bool:
    return np.array_equal(first.weights, -second.weights)


def _linked(node: ir.Node, operands: tuple[Any, ...]) -> Term | None:
    """Apply an element-wise node to terms with a link. Returns None if the result is no term."""
    match node.op_type, operands:
        case "Cast", [Term() as term]:
            is_kept = node.attributes.get_int("to") in (ir.DataType.FLOAT, ir.DataType.DOUBLE)
            return term if is_kept else None
        case "Sigmoid", [Term(link="none") as term]:
            return Term(term.weights, "sigmoid")
        case "Softmax", [Term(link="none") as term]:
            return Term(term.weights, "softmax")
        case "Log", [Term(link="sigmoid" | "softmax", logged=False) as term]:
            return replace(term, logged=True)
        case "Max", [Term(link="sigmoid" | "softmax", logged=False) as term, float(floor)]:
            return term if floor <= _FLOOR else None
        case ("Mul" | "Div", [Term() as term, 1]) | ("Mul", [1, Term() as term]):
            return term
        case "Sub", [1, Term(link="sigmoid", logged=False) as term]:
            return replace(term, weights=-term.weights)
        case "Sub", [
            Term(link="sigmoid", logged=True) as term,
            Term(link="sigmoid", logged=True) as rest,
        ]:
            return Term(term.weights) if _are_opposite(term, rest) else None
    return None
