"""A few nodes of a graph as one operator, which ONNX Runtime runs and autograd can cross."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from calibration.graph.analysis import Graph, Tensors
from calibration.graph.ops.registry import Node, from_array
from calibration.graph.to_torch.finite_differences import Differences
from calibration.memory import stop_if_out_of_memory
from guard.backends.onnx_runtime import runtime_errors
from guard.tensors import Array


@dataclass(frozen=True)
class _Layout:
    """Where a tensor has its rows: along `axis`, with `each` entries a row.

    A tensor without such an axis counts as one row.
    """

    axis: int | None
    each: int = 1

    @classmethod
    def of(cls, more: Array, fewer: Array) -> Self:
        """Infer the layout from a tensor's values for batches that differ by one row, or none."""
        growth = np.subtract(more.shape, fewer.shape)
        if not growth.any():
            return cls(None)
        (axis,) = np.flatnonzero(growth)
        return cls(int(axis), int(growth[axis]))

    def to_rows(self, tensor: Array) -> Array:
        if self.axis is None:
            return tensor[None]
        first = np.moveaxis(tensor, self.axis, 0)
        return first.reshape(-1, self.each, *first.shape[1:])

    def from_rows(self, rows: Array) -> Array:
        if self.axis is None:
            return np.asarray(rows[0])
        return np.moveaxis(rows.reshape(-1, *rows.shape[2:]), 0, self.axis)


class BlackBox:
    """The subgraph from `inputs` to `output`, with slopes from finite differences.

    Slopes are taken only by the inputs that `moving` names. `runs` has every tensor for two
    batches, which differ by one row unless the batch size is fixed.
    """

    def __init__(
        self,
        graph: Graph,
        inputs: list[str],
        output: str,
        moving: set[str],
        runs: tuple[Tensors, Tensors],
    ) -> None:
        more, fewer = runs
        self.inputs, self._output = inputs, output
        self._seen = [more[name] for name in inputs]
        self._function = graph.function({name: more[name] for name in inputs}, [output])

        places = [place for place, name in enumerate(self.inputs) if name in moving]
        self._layouts = {n: _Layout.of(self._seen[n], fewer[self.inputs[n]]) for n in places}
        self._result = _Layout.of(more[output], fewer[output]) if places else _Layout(None)
        self._slopes = {
            n: Differences(
                partial(self._of_rows, self._seen, n), layout.to_rows(self._seen[n]).astype("f")
            )
            for n, layout in self._layouts.items()
        }

    @property
    def has_slopes(self) -> bool:
        return bool(self._slopes)

    @property
    def jumps(self) -> bool:
        """Whether the output moves in steps, so that only a wide difference shows a slope."""
        return any(each.jumps for each in self._slopes.values())

    def __call__(self, _: Node, *inputs: Tensor) -> Tensor:
        if not self._slopes:
            return from_array(self.run(list(map(_to_array, inputs)))).to(torch.get_default_device())
        result: Tensor = _BlackBoxFunction.apply(self, *inputs)  # type: ignore[no-untyped-call]
        return result

    def run(self, inputs: Sequence[Array]) -> Array:
        try:
            return self._run(inputs)
        except runtime_errors() as error:  # A table ends somewhere.
            stop_if_out_of_memory(error)
            pairs = enumerate(zip(inputs, self._seen, strict=True))
            return self._run(
                [
                    x.clip(seen.min(), seen.max()) if n in self._slopes else x
                    for n, (x, seen) in pairs
                ]
            )

    def pull_back(self, inputs: Sequence[Array], gradient: Array) -> list[Array | None]:
        """The gradient at each input, from that at the output. An input without slopes has None."""
        rows = self._result.to_rows(gradient)
        rows = rows.reshape(len(rows), -1)
        found: list[Array | None] = [None] * len(inputs)
        for place, layout in self._layouts.items():
            function = partial(self._of_rows, inputs, place)
            x = layout.to_rows(inputs[place])
            found[place] = layout.from_rows(self._slopes[place].pull_back(function, x, rows))
        return found

    def _of_rows(self, inputs: Sequence[Array], place: int, rows: Array) -> Array:
        changed = [*inputs[:place], self._layouts[place].from_rows(rows), *inputs[place + 1 :]]
        result = self._result.to_rows(self.run(changed))
        return result.reshape(len(rows), -1).astype(np.float32, copy=False)

    def _run(self, inputs: Sequence[Array]) -> Array:
        feed = {}
        for name, x, seen in zip(self.inputs, inputs, self._seen, strict=True):
            is_quantised = x.dtype.kind == "f" and seen.dtype.kind in "iu"
            feed[name] = np.asarray(np.rint(x) if is_quantised else x, seen.dtype, order="C")
        return self._function(feed)[self._output]


class _BlackBoxFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, box: BlackBox, *inputs: Tensor) -> Tensor:
        context.box = box
        context.inputs = list(map(_to_array, inputs))
        return from_array(box.run(context.inputs)).float().to(inputs[0].device)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,) = gradients
        found = context.box.pull_back(context.inputs, _to_array(gradient))
        return None, *(None if x is None else from_array(x).to(gradient.device) for x in found)


def _to_array(tensor: Tensor) -> Array:
    return tensor.detach().cpu().numpy()
