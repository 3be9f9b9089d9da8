"""Running scorers on a problem's rows as the runtime would, for their scores and their cost."""

import time
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from calibration.graph.batching import BatchedModel
from calibration.graph.counting import count_work
from calibration.inputs.problem import Problem
from calibration.progress import in_batches
from guard.backends.heap import trim_heap
from guard.backends.onnx_runtime import OnnxGraph
from guard.detection.scorers import (
    FEATURES,
    GAP_WEIGHTS,
    GAPS,
    LOGITS,
    MARGIN,
    Evidence,
    ScorerGraphs,
    brittle_in_doubt,
    gather_evidence,
    logit_evidence,
)
from guard.tensors import Array

_BATCH_ROWS = 32
_BAND_ROWS = 8  # Of a batch, about as many lie in a cascade's band.
_TIMED_ROWS = 1024
_TIMED_SECONDS = 2.0


class Observer:
    """Runs scorers on a problem's rows. `model` is its own, perhaps with features exposed."""

    def __init__(self, problem: Problem, model: BatchedModel, progress: bool = False) -> None:
        self._problem = problem
        self._model = model
        self._progress = progress
        self._batch_rows = 2 if problem.classifier.is_large else _BATCH_ROWS  # For memory's sake.

    def features(self, index: Array) -> Array:
        parts = [evidence[FEATURES] for evidence in self._evidence("Reading features", index)]
        return np.concatenate(parts)

    def scores(self, graphs: ScorerGraphs, index: Array) -> Array:
        scorer = graphs.open(self._model.spec.fixed_batch)
        evidence = self._evidence("Trying a scorer", index)
        return np.concatenate([brittle_in_doubt(scorer(each), each[LOGITS]) for each in evidence])

    def scores_from_logits(self, graphs: ScorerGraphs, index: Array) -> Array:
        """The scores of a scorer that reads only logits, without running the model again."""
        evidence = logit_evidence(self._problem.logits[index], self._problem.rule)
        return brittle_in_doubt(graphs.open()(evidence), evidence[LOGITS])

    def stage_scores(self, cascade: ScorerGraphs, index: Array) -> tuple[Array, Array]:
        """The free score and the costly one, both for every row."""
        free = self.scores(ScorerGraphs(cascade.free), index)
        return free, self.scores(ScorerGraphs(gradient=cascade.gradient), index)

    def passes(self, graph: bytes) -> float:
        """A scorer's work over the model's. It is counted, so that one seed gives one bundle."""
        spec = self._model.spec
        batch = self._problem.batch(np.zeros(spec.fixed_batch or 1, int))
        evidence = gather_evidence(batch, self._model.runtime.run(batch), spec)
        model = self._model.proto.SerializeToString()
        plain = count_work(
            model, spec.logits_tensor, {spec.input.name: batch}, len(batch) / _BATCH_ROWS
        )
        feed = {name: evidence[name] for name in (*evidence, GAPS, GAP_WEIGHTS)}
        return count_work(graph, MARGIN, feed, len(batch) / _BAND_ROWS) / max(1, plain)

    def cost(self, graphs: ScorerGraphs, index: Array) -> float:
        """The scorer's CPU time over the model's, in turns on one thread."""
        spec = self._model.spec
        scorer = graphs.open(spec.fixed_batch, threads=1)
        rows = np.resize(np.random.default_rng(0).permutation(index), _BATCH_ROWS + _TIMED_ROWS)
        seconds = []
        for part in rows.reshape(-1, self._batch_rows):
            batch = self._problem.batch(part)
            start = time.thread_time()
            tensors = self._on_one_thread.run(batch)
            middle = time.thread_time()
            scorer(gather_evidence(batch, tensors, spec))
            seconds.append((middle - start, time.thread_time() - middle))
            if np.sum(seconds) > _TIMED_SECONDS:
                break
        # The first batch warms both up, which is nothing beside one that takes seconds.
        plain, scoring = np.mean(seconds[1:] or seconds, axis=0)
        return float(scoring / max(plain, 1e-9))

    @cached_property
    def _on_one_thread(self) -> OnnxGraph:
        trim_heap()
        graph, spec = self._model.proto.SerializeToString(), self._model.spec
        return OnnxGraph(graph, fixed_batch=spec.fixed_batch, threads=1)

    def _evidence(self, label: str, index: Array) -> Iterator[Evidence]:
        for part in in_batches(label, index, self._batch_rows, shown=self._progress):
            batch = self._problem.batch(part)
            yield gather_evidence(batch, self._model.runtime.run(batch), self._model.spec)
