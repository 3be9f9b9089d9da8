"""Formulas over a table's columns. They are parsed and interpreted, and never run as code.

A formula is arithmetic, comparisons, `and`, `or` and a few functions. A column whose name is no
identifier goes between backticks. Each operator has its value, and its range over intervals.
"""

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np

from guard.errors import quote
from guard.tensors import Array

MAX_LENGTH = 2000
MAX_DEPTH = 100
_ROUNDING = 1e-12  # The relative slack in a comparison, so that 0.1 + 0.2 <= 0.3 holds.
_TINY = 1e-300
_QUOTED = re.compile(r"`([^`]+)`")

Interval: TypeAlias = tuple[Array, Array]


class FormulaError(ValueError):
    """A text is no formula. The message names the cause and the remedy."""


class _Operator(NamedTuple):
    value: Callable[..., Array]
    range: Callable[..., Interval]


def _rising(function: Callable[..., Array]) -> _Operator:
    """An operator that never falls as an operand rises."""

    def over(*operands: Interval) -> Interval:
        lows, highs = zip(*operands, strict=True)
        return function(*lows), function(*highs)

    return _Operator(function, over)


def _corners(function: Callable[[Array, Array], Array], a: Interval, b: Interval) -> Interval:
    values = [function(first, second) for first in a for second in b]
    return reduce(np.minimum, values), reduce(np.maximum, values)


def _unless(is_open: Array, interval: Interval) -> Interval:
    return np.where(is_open, -math.inf, interval[0]), np.where(is_open, math.inf, interval[1])


def _divided(a: Array, b: Array) -> Array:
    return np.where(b == 0, math.nan, a / b)


def _quotients(a: Interval, b: Interval) -> Interval:
    """A divisor that ends at 0 keeps its sign, and only its size is unbounded."""
    ends = np.where(b[0] == 0, _TINY, b[0]), np.where(b[1] == 0, -_TINY, b[1])
    return _unless((b[0] < 0) & (b[1] > 0), _corners(np.divide, a, ends))


def _sizes(a: Interval) -> Interval:
    return np.maximum(np.maximum(a[0], -a[1]), 0), np.maximum(-a[0], a[1])


def _powers(a: Interval, b: Interval) -> Interval:
    """A power is monotone in each operand, except where its base passes 0."""
    low, high = _corners(np.power, a, b)
    passes_zero = (a[0] <= 0) & (a[1] >= 0)
    is_open = ((a[0] < 0) & (b[0] != b[1])) | (passes_zero & (b[0] < 0))
    return _unless(is_open, (np.where(passes_zero, np.minimum(low, 0), low), high))


def _rounded(a: Array, digits: Array = np.zeros(())) -> Array:  # noqa: B008
    return np.asarray(np.rint(a * 10.0**digits) / 10.0**digits)


def _raised(a: Array) -> Array:
    return np.asarray(a + _ROUNDING * np.abs(a) * np.isfinite(a))


_NEGATIVE = _Operator(operator.neg, lambda a: (-a[1], -a[0]))
_DIFFERENCE = _Operator(operator.sub, lambda a, b: (a[0] - b[1], a[1] - b[0]))
_SIZE = _Operator(np.abs, _sizes)
_LEAST, _GREATEST = _rising(np.minimum), _rising(np.maximum)
_RAISED = _rising(_raised)
_BELOW = _rising(lambda a: a - _TINY)
_INDICATOR = _rising(lambda slack: np.heaviside(slack, 1))
_ARITHMETIC: dict[type[ast.operator], _Operator] = {
    ast.Add: _rising(operator.add),
    ast.Sub: _DIFFERENCE,
    ast.Mult: _Operator(operator.mul, lambda a, b: _corners(operator.mul, a, b)),
    ast.Div: _Operator(_divided, _quotients),
    ast.Pow: _Operator(np.power, _powers),
}
_FUNCTIONS = {
    "abs": _SIZE,
    "ceil": _rising(np.ceil),
    "exp": _rising(np.exp),
    "floor": _rising(np.floor),
    "log": _rising(np.log),
    "log1p": _rising(np.log1p),
    "max": _GREATEST,
    "min": _LEAST,
    "round": _rising(_rounded),
    "sqrt": _rising(np.sqrt),
}
_OF_ONE = _FUNCTIONS.keys() - {"min", "max"}

_Term: TypeAlias = "str | np.float64 | tuple[_Operator, tuple[_Term, ...]]"


@dataclass(frozen=True)
class Formula:
    """A parsed formula. A condition's value is its slack, which is at least 0 where it holds."""

    text: str
    names: tuple[str, ...]  # The columns that it reads, each once.
    _term: _Term

    def __post_init__(self) -> None:
        if not self.names:
            raise FormulaError("reads no column; name one in it, or leave it out")

    @classmethod
    def of_number(cls, text: str) -> "Formula":
        """Parse arithmetic, in which a comparison counts as 1 or 0. Raises `FormulaError`."""
        parser = _Parser(text)
        term = parser.number(parser.tree, 0)
        return cls(text, tuple(parser.names), term)

    @classmethod
    def of_condition(cls, text: str) -> "Formula":
        """Parse comparisons, joined by `and` and `or`. Raises `FormulaError`."""
        parser = _Parser(text)
        term = parser.slack(parser.tree, 0)
        return cls(text, tuple(parser.names), term)

    def value(self, columns: Mapping[str, Array]) -> Array:
        """The formula's value on float64 columns that broadcast.

        It is NaN where a part is missing, and for a division by zero.
        """

        def of(term: _Term) -> Array:
            if isinstance(term, tuple):
                return term[0].value(*map(of, term[1]))
            return columns[term] if isinstance(term, str) else np.asarray(term)

        with np.errstate(all="ignore"):
            value = of(self._term)
        return np.where(np.isfinite(value), value, math.nan)

    def range(self, columns: Mapping[str, Interval]) -> Interval:
        """An interval that holds every finite `value` with the columns in these intervals."""

        def of(term: _Term) -> Interval:
            if isinstance(term, tuple):
                low, high = term[0].range(*map(of, term[1]))
                return np.fmax(low, -math.inf), np.fmin(high, math.inf)  # NaN rules nothing out.
            return columns[term] if isinstance(term, str) else (np.asarray(term),) * 2

        with np.errstate(all="ignore"):
            return of(self._term)


class _Parser:
    """Turns a formula into terms. Python parses the text, and only known nodes are accepted."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_LENGTH:
            raise FormulaError(f"is longer than {MAX_LENGTH:,} characters; shorten it")
        self.names: dict[str, None] = {}
        self._quoted: dict[str, str] = {}
        self._source = " ".join(_QUOTED.sub(self._placeholder, text).split())
        try:
            self.tree = ast.parse(self._source, mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise FormulaError(
                "is no arithmetic; write it as in `loan amount` / (income + 1), with backticks "
                "around a name that has spaces or signs"
            ) from error

    def _placeholder(self, match: re.Match[str]) -> str:
        name = f"_quoted_{len(self._quoted)}_"
        self._quoted[name] = match[1]
        return f" {name} "

    def number(self, node: ast.expr, depth: int) -> _Term:
        if depth > MAX_DEPTH:
            raise FormulaError(f"nests more than {MAX_DEPTH} operations; shorten it")

        def applied(function: _Operator, *operands: ast.expr) -> _Term:
            return function, tuple(self.number(each, depth + 1) for each in operands)

        match node:
            case ast.Name():  # Python would normalise its letters, so it is read from the text.
                written = ast.get_source_segment(self._source, node) or node.id
                self.names[name := self._quoted.get(written, written)] = None
                return name
            case ast.Constant(int() | float() as value) if abs(value) < 1e300:
                return np.float64(value)
            case ast.UnaryOp(ast.USub(), operand):
                return applied(_NEGATIVE, operand)
            case ast.UnaryOp(ast.UAdd(), operand):
                return self.number(operand, depth + 1)
            case ast.BinOp(left, sign, right) if type(sign) in _ARITHMETIC:
                return applied(_ARITHMETIC[type(sign)], left, right)
            case ast.Call(ast.Name("min" | "max" as name), [_, _, *_] as operands, []):
                return _joined(_FUNCTIONS[name], [self.number(n, depth + 1) for n in operands])
            case ast.Call(ast.Name("round"), [operand, ast.Constant(int()) as digits], []):
                return applied(_FUNCTIONS["round"], operand, digits)
            case ast.Call(ast.Name(name), [operand], []) if name in _OF_ONE:
                return applied(_FUNCTIONS[name], operand)
            case ast.Compare() | ast.BoolOp():
                return _INDICATOR, (self.slack(node, depth + 1),)
        raise FormulaError(
            f"is no arithmetic at {quote(self._shown(node))}; use columns, numbers, + - * / **, "
            f"comparisons and the functions {', '.join(_FUNCTIONS)}"
        )

    def slack(self, node: ast.expr, depth: int) -> _Term:
        if isinstance(node, ast.BoolOp) and depth <= MAX_DEPTH:
            join = _LEAST if isinstance(node.op, ast.And) else _GREATEST
            return _joined(join, [self.slack(each, depth + 1) for each in node.values])
        if not isinstance(node, ast.Compare):
            self.number(node, depth)
            raise FormulaError("is no comparison; write it as in amount <= price")
        sides = [self.number(each, depth + 1) for each in (node.left, *node.comparators)]
        pairs = zip(node.ops, pairwise(sides), strict=True)
        return _joined(_LEAST, [_compared(sign, *pair) for sign, pair in pairs])

    def _shown(self, node: ast.expr) -> str:
        shown = ast.get_source_segment(self._source, node) or ""
        return reduce(lambda text, pair: text.replace(*pair), self._quoted.items(), shown)


def _joined(function: _Operator, terms: list[_Term]) -> _Term:
    """A balanced tree, so that a long list does not nest deeply."""
    half = len(terms) // 2
    if not half:
        return terms[0]
    return function, (_joined(function, terms[:half]), _joined(function, terms[half:]))


def _compared(sign: ast.cmpop, left: _Term, right: _Term) -> _Term:
    def at_most(less: _Term, more: _Term) -> _Term:
        return _DIFFERENCE, ((_RAISED, (more,)), less)

    def below(less: _Term, more: _Term) -> _Term:
        return _BELOW, ((_DIFFERENCE, (more, (_RAISED, (less,)))),)

    match sign:
        case ast.LtE():
            return at_most(left, right)
        case ast.GtE():
            return at_most(right, left)
        case ast.Lt():
            return below(left, right)
        case ast.Gt():
            return below(right, left)
        case ast.Eq():
            return _LEAST, (at_most(left, right), at_most(right, left))
        case ast.NotEq():
            return _GREATEST, (below(left, right), below(right, left))
    raise FormulaError("is no arithmetic; compare with <, <=, >, >=, == or !=")
