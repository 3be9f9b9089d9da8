"""LSTM, GRU and RNN. Sequences are [steps, rows, features], and states [rows, hidden]."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from calibration.graph.ops.registry import Node, Registry

operators = Registry()

_Activation: TypeAlias = Callable[[Tensor], Tensor]
_States: TypeAlias = Sequence[Tensor]
# From the input's part in the gates and the states, to the next states. The first is the output.
_Cell: TypeAlias = Callable[[Tensor, _States], _States]

# Each function, and its default alpha and beta, as far as it takes them.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "relu": (torch.relu, ()),
    "tanh": (torch.tanh, ()),
    "sigmoid": (torch.sigmoid, ()),
    "softsign": (functional.softsign, ()),
    "softplus": (functional.softplus, ()),
    "elu": (functional.elu, (1.0,)),
    "leakyrelu": (functional.leaky_relu, (0.01,)),
    "thresholdedrelu": (lambda x, alpha: torch.where(x > alpha, x, 0), (1.0,)),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: alpha * torch.tanh(x * beta), (1.0, 1.0)),
    "hardsigmoid": (lambda x, alpha, beta: (x * alpha + beta).clamp(0, 1), (0.2, 0.5)),
}


@dataclass(frozen=True)
class _Direction:
    """The weights and activations of a recurrent node in one direction."""

    node: Node
    recurrence: Tensor  # [hidden, gates * hidden]
    bias: Tensor  # Of the recurrence.
    peepholes: Tensor | None
    activations: Sequence[_Activation]

    def clip(self, gates: Tensor) -> Tensor:
        limit = self.node.get("clip")
        return gates if limit is None else gates.clamp(-limit, limit)


def _rnn_cell(part: _Direction) -> tuple[_Cell, Tensor]:
    """An RNN's cell, and the bias that the caller has to add to its input."""
    (activation,) = part.activations

    def cell(given: Tensor, states: _States) -> _States:
        return [activation(part.clip(given.addmm(states[0], part.recurrence)))]

    return cell, part.bias


def _gru_cell(part: _Direction) -> tuple[_Cell, Tensor]:
    gate, squash = part.activations
    size = len(part.recurrence)
    sizes = [2 * size, size]
    for_gates, for_new = (each.contiguous() for each in part.recurrence.split(sizes, 1))
    bias_of_new = part.bias[2 * size :]

    def cell(given: Tensor, states: _States) -> _States:
        (hidden,) = states
        gates, new = given.split(sizes, 1)
        update, reset = gate(part.clip(gates.addmm(hidden, for_gates))).chunk(2, 1)
        if part.node.get("linear_before_reset"):
            new = new.addcmul(reset, bias_of_new.addmm(hidden, for_new))
        else:
            new = (new + bias_of_new).addmm(reset * hidden, for_new)
        return [squash(part.clip(new)).lerp(hidden, update)]

    return cell, functional.pad(part.bias[: 2 * size], (0, size))


def _lstm_cell(part: _Direction) -> tuple[_Cell, Tensor]:
    gate, squash, shape_output = part.activations
    peepholes = None if part.peepholes is None else part.peepholes.chunk(3)

    def cell(given: Tensor, states: _States) -> _States:
        hidden, memory = states
        input_gate, output_gate, forget_gate, new = given.addmm(hidden, part.recurrence).chunk(4, 1)
        if peepholes is not None:
            input_gate = input_gate.addcmul(memory, peepholes[0])
            forget_gate = forget_gate.addcmul(memory, peepholes[2])
        input_gate = gate(part.clip(input_gate))
        forget_gate = (
            1 - input_gate if part.node.get("input_forget") else gate(part.clip(forget_gate))
        )
        memory = (forget_gate * memory).addcmul(input_gate, squash(part.clip(new)))
        if peepholes is not None:
            output_gate = output_gate.addcmul(memory, peepholes[1])
        return [gate(part.clip(output_gate)) * shape_output(memory), memory]

    return cell, part.bias


_KINDS = {
    "RNN": (_rnn_cell, ["tanh"]),
    "GRU": (_gru_cell, ["sigmoid", "tanh"]),
    "LSTM": (_lstm_cell, ["sigmoid", "tanh", "tanh"]),
}


def recurrent(
    kind: str,
    node: Node,
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    memory: Tensor | None = None,
    peepholes: Tensor | None = None,
) -> list[Tensor]:
    """Run an RNN, a GRU or an LSTM. Returns the output at every step, then each last state."""
    make_cell, usual = _KINDS[kind]
    directions, width, size = recurrence.shape
    activations = list(_activations(node, usual * directions))
    initial = [hidden, memory] if kind == "LSTM" else [hidden]
    if rows_first := node.get("layout"):
        x = x.transpose(0, 1)
        initial = [None if each is None else each.transpose(0, 1) for each in initial]
    biases = x.new_zeros(directions, 2 * width) if bias is None else bias
    if lengths is not None:
        lengths = None if (lengths == len(x)).all() else lengths.to(x.device)
    is_plain = _is_plain_lstm(kind, node, usual * directions) and peepholes is None

    results = []
    for number in range(directions):
        states = [x.new_zeros(x.shape[1], size) if s is None else s[number] for s in initial]
        backward = number == 1 or node.get("direction") == "reverse"
        if is_plain and lengths is None:
            own = weight[number], recurrence[number], *biases[number].chunk(2)
            results.append(_torchs_lstm(x, own, states, backward))
            continue
        part = _Direction(
            node,
            recurrence[number].T.contiguous(),
            biases[number, width:],
            None if peepholes is None else peepholes[number],
            activations[number * len(usual) :][: len(usual)],
        )
        cell, own_bias = make_cell(part)
        given = functional.linear(x, weight[number], biases[number, :width] + own_bias)
        results.append(_unroll(cell, given, states, lengths, backward))

    outputs, *last = zip(*results, strict=True)
    sequence = outputs[0][:, None] if directions == 1 else torch.stack(outputs, 1)
    if rows_first:
        return [sequence.permute(2, 0, 1, 3), *(torch.stack(each, 1) for each in last)]
    return [sequence, *map(torch.stack, last)]


def _is_plain_lstm(kind: str, node: Node, usual: list[str]) -> bool:
    activations = [name.lower() for name in node.get("activations") or usual]
    has_extras = node.get("clip") is not None or node.get("input_forget")
    return kind == "LSTM" and activations == usual and not has_extras


def _torchs_lstm(
    x: Tensor, weights: Sequence[Tensor], states: _States, backward: bool
) -> list[Tensor]:
    """An LSTM by torch's kernel, which is twice as fast as `_unroll` and reorders the gates."""
    gates = (each.chunk(4) for each in weights)  # Input, output, forget and cell.
    ordered = [torch.cat([i, f, c, o]) for i, o, f, c in gates]
    first = [each[None].contiguous() for each in states]
    x = x.flip(0) if backward else x
    # Only in training does cuDNN keep what a gradient needs. Without dropout, nothing else differs.
    outputs, *last = torch.lstm(x, first, ordered, True, 1, 0.0, True, False, False)
    return [outputs.flip(0) if backward else outputs, *(each[0] for each in last)]


def _unroll(
    cell: _Cell, given: Tensor, states: _States, lengths: Tensor | None, backward: bool
) -> list[Tensor]:
    """Run a cell over a sequence. Past its length, a row's output is 0 and its states stay."""
    order = -1 if backward else 1
    outputs = []
    for step, each in list(enumerate(given.unbind()))[::order]:
        following = cell(each, states)
        output = following[0]
        if lengths is not None:
            inside = (lengths > step)[:, None]
            output = output * inside
            following = [new.where(inside, old) for new, old in zip(following, states, strict=True)]
        states = following
        outputs.append(output)
    return [torch.stack(outputs[::order]), *states]


def _activations(node: Node, usual: list[str]) -> Iterator[_Activation]:
    """Yield a node's activations. Its alphas and betas go, in turn, to those that take one."""
    given = [iter(node.get(f"activation_{name}", ())) for name in ("alpha", "beta")]
    for name in node.get("activations") or usual:
        function, defaults = _ACTIVATIONS[name.lower()]
        values = [next(source, default) for source, default in zip(given, defaults, strict=False)]
        yield partial(_call, function, values)


def _call(function: Callable[..., Tensor], values: list[float], x: Tensor) -> Tensor:
    return function(x, *values)


operators.update({kind: partial(recurrent, kind) for kind in _KINDS})
