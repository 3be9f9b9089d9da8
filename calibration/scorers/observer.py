"""Running scorers on a problem's rows as the runtime would, for their scores and their cost."""

import time
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from calibration.inputs.problem import Problem
from calibration.models.batching import BatchedModel
from guard.backends.onnx_runtime import OnnxGraph
from guard.detection.scorers import (
    FEATURES,
    LOGITS,
    Evidence,
    ScorerGraphs,
    brittle_in_doubt,
    gather_evidence,
)
from guard.tensors import Array

_BATCH_ROWS = 32
_ROWS_IN_BAND = 8
_TIMED_ROWS = 1024
_TIMED_SECONDS = 2.0
# Serving a request takes this long even with no model, so a budget counts no model as cheaper.
_LEAST_SECONDS_A_BATCH = 2e-4


class Observer:
    """`model` is the problem's, perhaps with its features exposed."""

    def __init__(self, problem: Problem, model: BatchedModel) -> None:
        self._problem, self._model = problem, model

    def features(self, index: Array) -> Array:
        parts = [evidence[FEATURES] for evidence in self._evidence(index)]
        return np.concatenate(parts)

    def scores(self, graphs: ScorerGraphs, index: Array) -> Array:
        scorer = graphs.open(self._model.spec.fixed_batch)
        parts = [brittle_in_doubt(scorer(each), each[LOGITS]) for each in self._evidence(index)]
        return np.concatenate(parts)

    def cost(self, graphs: ScorerGraphs, index: Array) -> float:
        """The scorer's CPU time over the model's, in turns on one thread, in batches of 32."""
        plain, scoring = self._seconds(graphs, index, _BATCH_ROWS)
        return scoring / max(plain, 1e-9)

    def cost_in_band(self, graphs: ScorerGraphs, index: Array) -> float:
        """The same for each row that it scores, where that is only a part of each batch."""
        plain, scoring = self._seconds(graphs, index, _ROWS_IN_BAND)
        return scoring / max(plain, _LEAST_SECONDS_A_BATCH) * _BATCH_ROWS / _ROWS_IN_BAND

    def _seconds(self, graphs: ScorerGraphs, index: Array, scored: int) -> tuple[float, float]:
        """For the model on a batch, and the scorer on that many of its rows."""
        spec, rng = self._model.spec, np.random.default_rng(0)
        scorer, seconds = graphs.open(spec.fixed_batch, threads=1), []
        for batch in self._batches(np.resize(rng.permutation(index), _BATCH_ROWS + _TIMED_ROWS)):
            start = time.thread_time()
            tensors = self._on_one_thread.run(batch)
            middle = time.thread_time()
            evidence = gather_evidence(batch, tensors, spec)
            scorer({name: rows[:scored] for name, rows in evidence.items()})
            seconds.append((middle - start, time.thread_time() - middle))
            if np.sum(seconds[1:]) > _TIMED_SECONDS:
                break
        plain, scoring = np.mean(seconds[1:], axis=0)  # The first batch warms both up.
        return float(plain), float(scoring)

    @cached_property
    def _on_one_thread(self) -> OnnxGraph:
        graph, spec = self._model.proto.SerializeToString(), self._model.spec
        return OnnxGraph(graph, fixed_batch=spec.fixed_batch, threads=1)

    def _batches(self, index: Array) -> Iterator[Array]:
        for start in range(0, len(index), _BATCH_ROWS):
            yield self._problem.batch(index[start : start + _BATCH_ROWS])

    def _evidence(self, index: Array) -> Iterator[Evidence]:
        for batch in self._batches(index):
            tensors = self._model.runtime.run(batch)
            yield gather_evidence(batch, tensors, self._model.spec)
