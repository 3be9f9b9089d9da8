"""Two ways to take a model's gradients: torch's autograd, and a backward graph in ONNX Runtime.

Both can soften Relus: the forward pass stays exact, and the backward pass takes the slope
`clip(0.5 + sharpness * input, 0, 1)`, which lets an attack feel units that are nearly on.
In torch, Signs are softened along with them.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from calibration.graph.to_backward.graph import ROWS, WEIGHTS, Differentiator, sharpness_input
from calibration.graph.to_torch.interpreter import Interpreter
from calibration.memory import stop_if_out_of_memory
from calibration.models.devices import exact_on
from guard.backends.onnx_runtime import open_session
from guard.bundle.preprocessing import Preprocessing


class Engine(Protocol):
    """A source of logits and gradients.

    `x` is [N, features] in data units, and logits are the model's own, as [N, outputs].
    """

    def logits(self, x: Tensor) -> Tensor: ...

    def gradient(
        self, x: Tensor, weights: Tensor, sharpness: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The logits, and the gradient of their weighted sum. `sharpness` is [N, relus]."""

    def relu_inputs(self, x: Tensor) -> list[Tensor]:
        """What each Relu that can be softened receives, as [N, ...]."""


class TorchEngine:
    """Gradients by torch's autograd, for any supported model on any device."""

    def __init__(
        self,
        graph: Interpreter,
        preprocessing: Preprocessing,
        fixed_batch: int | None,
        device: torch.device,
    ) -> None:
        self._graph, self._fixed_batch, self._device = graph, fixed_batch, device
        self._shape = preprocessing.row_shape
        self._mean, self._std = (
            torch.from_numpy(preprocessing.broadcast(values)).to(device)
            for values in (preprocessing.mean, preprocessing.std)
        )
        self._maps = fixed_batch is not None and _can_be_mapped(
            graph, torch.zeros(1, fixed_batch, *self._shape, device=device)
        )
        self.is_stepwise = graph.is_stepwise
        # From output to input, for each Relu or Sign that has the rows as its first axis.
        self.relus = graph.kinks if fixed_batch is None else {}
        for rows in (2, 3) if fixed_batch is None else ():
            values = graph.run(torch.zeros(rows, *self._shape, device=device))
            self.relus = {y: x for y, x in self.relus.items() if values[y].shape[:1] == (rows,)}

    def values_computed(self, rows: int) -> int:
        graph = self._graph
        values = graph.run(torch.zeros(rows, *self._shape, device=self._device))
        return sum(value.numel() for name, value in values.items() if name not in graph.constants)

    def logits(self, x: Tensor) -> Tensor:
        with exact_on(self._device):
            return self._forward(x, {})

    def gradient(
        self, x: Tensor, weights: Tensor, sharpness: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        softened = {} if sharpness is None else dict(zip(self.relus, sharpness.T, strict=True))
        with torch.enable_grad(), exact_on(self._device):
            point = x.detach().requires_grad_()
            logits = self._forward(point, softened)
            if not logits.requires_grad:
                return logits, torch.zeros_like(x)
            (gradient,) = torch.autograd.grad(logits, point, weights)
        return logits.detach(), gradient

    def relu_inputs(self, x: Tensor) -> list[Tensor]:
        with exact_on(self._device):
            values = self._graph.run(self._normalise(x))
        return [values[name] for name in self.relus.values()]

    def _normalise(self, x: Tensor) -> Tensor:
        return (x.reshape(-1, *self._shape) - self._mean) / self._std

    def _forward(self, x: Tensor, softened: Mapping[str, Tensor]) -> Tensor:
        batch, size = self._normalise(x), self._fixed_batch
        if size is None:
            return self._graph.run(batch, softened)[self._graph.output].reshape(len(x), -1)
        # The graph takes exactly `size` rows, so it is mapped over groups of that many.
        groups = -(-len(x) // size)
        filled = batch[torch.arange(groups * size, device=self._device) % len(x)]
        grouped = filled.unflatten(0, (groups, size))
        output: Tensor = (
            torch.vmap(self._graph)(grouped)
            if self._maps
            else torch.stack([self._graph(group) for group in grouped])
        )
        return output.reshape(groups * size, -1)[: len(x)]


def _can_be_mapped(graph: Interpreter, groups: Tensor) -> bool:
    """Whether `torch.vmap` can run the graph, which must neither branch nor leave torch."""
    try:
        torch.vmap(graph)(groups)
    except RuntimeError as error:
        stop_if_out_of_memory(error)
        return False
    return True


class OnnxEngine:
    """Gradients by a backward graph in ONNX Runtime, for the common operators, on one thread."""

    def __init__(self, writer: Differentiator, logits: str, relus: Mapping[str, str]) -> None:
        self._exact = open_session(writer.gradient(), threads=1)
        self._logits = open_session(writer.tensors([logits]), threads=1)
        self._sharpness = [sharpness_input(number) for number in range(len(relus))]
        if relus:
            self._soft = open_session(writer.gradient(list(relus)), threads=1)
            self._relus = open_session(writer.tensors(list(relus.values())), threads=1)

    def logits(self, x: Tensor) -> Tensor:
        return _run(self._logits, [ROWS], [x])[0].reshape(len(x), -1)

    def gradient(
        self, x: Tensor, weights: Tensor, sharpness: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if sharpness is None or not self._sharpness:
            logits, gradient = _run(self._exact, [ROWS, WEIGHTS], [x, weights])
        else:
            names = [ROWS, WEIGHTS, *self._sharpness]
            logits, gradient = _run(self._soft, names, [x, weights, *sharpness.T.contiguous()])
        return logits.reshape(len(x), -1), gradient

    def relu_inputs(self, x: Tensor) -> list[Tensor]:
        return _run(self._relus, [ROWS], [x]) if self._sharpness else []


def _run(session: Any, names: Sequence[str], inputs: Sequence[Tensor]) -> list[Tensor]:
    feed = {name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True)}
    return [torch.from_numpy(output) for output in session.run(None, feed)]
