"""A reading that differs from the model of record gets no promise."""

import numpy as np
import pytest
import torch

from calibration.graph import importing
from calibration.graph.writer import NodeWriter
from calibration.inputs.problem import load_problem
from guard import GuardError
from support.composed import HEADS, Builder
from support.graphs import random_linear, random_rows, save

WEIGHT, BIAS = random_linear(3, 2)


@pytest.mark.parametrize("head", ["softmax", "only the class"])
def test_a_rewrite_that_moves_the_boundary_between_the_rows_stops_the_run(
    tmp_path, monkeypatch, head
):
    b, x = Builder(), random_rows(60, 2)
    logits = b.Gemm(b.input("x"), WEIGHT, BIAS)
    model = save(b.model(**HEADS[head].write(b, logits)), tmp_path)
    x = x[np.diff(np.sort(x @ WEIGHT + BIAS))[:, -1] > 0.2]
    load_problem(model, x)

    real = importing.as_tensors

    def shifting(graph):
        real(graph)
        writer = NodeWriter(graph, "fault/")
        writer.interpose(logits, lambda: writer.op("Add", logits, np.array([0, 0.05, 0.1])))

    monkeypatch.setattr(importing, "as_tensors", shifting)
    with pytest.raises(GuardError, match="differs from the decision that would be guarded"):
        load_problem(model, x)


class Branching(torch.nn.Module):
    """Tracing keeps only the branch that the first rows take."""

    def forward(self, x):
        return -x if x.max() > 50 else x + 0


@pytest.mark.slow
def test_a_module_is_held_to_its_export_on_all_its_rows():
    x = random_rows(30, 3)
    assert load_problem(Branching(), x).prediction.tolist() == x.argmax(1).tolist()
    x[20, 0] = 60
    with pytest.raises(GuardError, match="'output' differs"):
        load_problem(Branching(), x)
