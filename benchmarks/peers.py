"""A model as other libraries take it."""

import torch
from torch import Tensor

from calibration.inputs.problem import Problem
from calibration.models.engines import TorchEngine
from calibration.models.interpreter import CPU, Interpreter


class TorchModel(torch.nn.Module):
    """From rows in data units to logits, by plain torch operators."""

    def __init__(self, problem: Problem) -> None:
        super().__init__()
        spec = problem.model.spec
        graph = Interpreter(problem.model.proto, spec.input.name, spec.logits_tensor)
        self._engine = TorchEngine(graph, problem.preprocessing, spec.fixed_batch, CPU)

    def forward(self, rows: Tensor) -> Tensor:
        return self._engine.logits(rows)
