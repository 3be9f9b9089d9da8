"""A model as other libraries take it."""

from dataclasses import replace

import torch
from torch import Tensor

from calibration.graph.to_torch.interpreter import CPU, Interpreter
from calibration.inputs.problem import Problem
from calibration.models.engines import TorchEngine


def torch_engine(problem: Problem) -> TorchEngine:
    spec = problem.model.spec
    graph = Interpreter(problem.imported.core)
    return TorchEngine(graph, problem.preprocessing, spec.fixed_batch, CPU)


def on_torch(problem: Problem) -> Problem:
    """For our attacks to take their gradients as the peers do."""
    return replace(problem, classifier=replace(problem.classifier, engine=torch_engine(problem)))


class TorchModel(torch.nn.Module):
    """From rows in data units to logits, by plain torch operators."""

    def __init__(self, problem: Problem) -> None:
        super().__init__()
        self._engine = torch_engine(problem)

    def forward(self, rows: Tensor) -> Tensor:
        return self._engine.logits(rows)
