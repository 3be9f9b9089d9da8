"""Running scorers on a problem's rows as the runtime would, for their scores and their cost."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np

from calibration.graph.cost_model import Count, count_work
from calibration.graph.features import Features, exposing
from calibration.inputs.problem import Problem
from calibration.progress import in_batches
from guard.backends.heap import trim_heap
from guard.backends.onnx_runtime import OnnxGraph
from guard.detection.scorers import (
    ACTIVATION,
    FEATURES,
    FEATURES_TENSOR,
    GAP_WEIGHTS,
    GAPS,
    LOGITS,
    MARGIN,
    MODEL_LOGITS,
    RIVAL,
    Cascade,
    Evidence,
    ScorerGraphs,
    brittle_in_doubt,
    gather_evidence,
    logit_evidence,
)
from guard.tensors import Array

BATCH_ROWS = 32  # Costs hold for batches of this size.
_TIMED_ROWS = 1024
_TIMED_SECONDS = 1.0


class Exposed(NamedTuple):
    """What the model returns for a scorer, beside its own outputs."""

    features: Features | None = None
    activations: tuple[str, ...] = ()


@dataclass(frozen=True)
class PairMargins:
    """Each pair's free and costly margin, as [N, rivals]. Without a gradient, both are the free."""

    free: Array
    costly: Array


class ScorerRunner:
    """Runs the model and a scorer's graphs on a problem's rows, and counts or times their work."""

    def __init__(self, problem: Problem, progress: bool = False) -> None:
        self._problem = problem
        self._spec = problem.model.spec
        self._progress = progress
        self._batch_rows = 2 if problem.classifier.is_large else BATCH_ROWS  # For memory's sake.
        self._counted: dict[Exposed, Count] = {}
        self._open: dict[tuple[Exposed, int | None], OnnxGraph] = {}

    def logits_and_features(self, batch: Array, features: Features | None) -> tuple[Array, Array]:
        evidence = self._gather(batch, Exposed(features))
        return evidence[MODEL_LOGITS], evidence.get(FEATURES, evidence[MODEL_LOGITS][:, :0])

    def scores(self, graphs: ScorerGraphs, exposed: Exposed, index: Array) -> Array:
        """The served score of each row at `index`."""
        scorer = graphs.open(self._spec.fixed_batch)
        if graphs.gradient is None and exposed == Exposed():  # The model need not run again.
            evidence = iter([logit_evidence(self._problem.logits[index], self._problem.rule)])
        else:
            evidence = self._evidence(exposed, index)
        return np.concatenate([brittle_in_doubt(scorer(each), each[LOGITS]) for each in evidence])

    def pair_margins(self, graphs: ScorerGraphs, exposed: Exposed, index: Array) -> PairMargins:
        """Both margins of the rows at `index`, as a cascade has them, but without any band."""
        cascade = cast(Cascade, replace(graphs, band=None).open(self._spec.fixed_batch))
        free, costly = [], []
        for evidence in self._evidence(exposed, index):
            free.append(np.nan_to_num(cascade.free_margins(evidence)))
            costly.append(cascade.refined(evidence, free[-1].copy()))
        return PairMargins(np.concatenate(free), np.concatenate(costly))

    def model_work(self, exposed: Exposed) -> Count:
        """The model's work with these tensors exposed: counted, so one seed gives one bundle."""
        if exposed not in self._counted:
            model = exposing(self._problem.model, *exposed).SerializeToString()
            outputs = [self._spec.logits_tensor, *exposed.activations]
            outputs += [FEATURES_TENSOR] if exposed.features else []
            feed = {self._spec.input.name: self._sample()}
            self._counted[exposed] = count_work(model, outputs, feed)
        return self._counted[exposed]

    def scorer_work(self, graph: bytes, exposed: Exposed) -> Count:
        """The counted work of one of a scorer's graphs."""
        batch = self._sample()
        evidence = self._gather(batch, exposed)
        activations = [ACTIVATION + name for name in exposed.activations]
        feed = {name: evidence[name] for name in (*evidence, GAPS, GAP_WEIGHTS, *activations)}
        return count_work(graph, [MARGIN], feed | {RIVAL: np.zeros((len(batch), 1), np.int64)})

    def cost(self, graphs: ScorerGraphs, exposed: Exposed, index: Array) -> float:
        """The CPU time of the model and the scorer over the plain model's, on one thread."""
        plain, model = self._model(Exposed(), threads=1), self._model(exposed, threads=1)
        scorer = graphs.open(self._spec.fixed_batch, threads=1)
        rows = np.resize(np.random.default_rng(0).permutation(index), BATCH_ROWS + _TIMED_ROWS)
        seconds = []
        for part in rows.reshape(-1, self._batch_rows):
            batch = self._problem.batch(part)
            start = time.thread_time()
            plain.run(batch)
            middle = time.thread_time()
            scorer(gather_evidence(batch, model.run(batch), self._spec))
            seconds.append((middle - start, time.thread_time() - middle))
            if np.sum(seconds) > _TIMED_SECONDS:
                break
        # The first batch warms both up, which is nothing beside one that takes seconds.
        without, with_scorer = np.mean(seconds[1:] or seconds, axis=0)
        return max(1.0, float(with_scorer / max(without, 1e-9)))

    def _sample(self) -> Array:
        return self._problem.batch(np.zeros(self._spec.fixed_batch or 1, int))

    def _model(self, exposed: Exposed, threads: int | None = None) -> OnnxGraph:
        """A session of the model with these tensors exposed.

        Only the latest is kept open, since each holds a copy of the weights.
        """
        problem = self._problem
        if exposed == Exposed():
            return problem.classifier.served.graph if threads else problem.model.runtime
        if (key := (exposed, threads)) not in self._open:
            self._open.clear()
            trim_heap()
            graph = exposing(problem.model, *exposed).SerializeToString()
            self._open[key] = OnnxGraph(graph, fixed_batch=self._spec.fixed_batch, threads=threads)
        return self._open[key]

    def _gather(self, batch: Array, exposed: Exposed) -> Evidence:
        return gather_evidence(batch, self._model(exposed).run(batch), self._spec)

    def _evidence(self, exposed: Exposed, index: Array) -> Iterator[Evidence]:
        for part in in_batches("Trying a scorer", index, self._batch_rows, shown=self._progress):
            yield self._gather(self._problem.batch(part), exposed)
