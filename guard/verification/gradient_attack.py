"""An adversarial example within eps in a few gradient steps, for a row that is being served.

One full step goes toward each near rival in turn, as in FGSM (Goodfellow et al., arXiv 1412.6572).
The best is then refined by Frank-Wolfe steps with momentum (Chen et al., arXiv 1811.10828), which
stay within any norm's ball and the bounds without a projection.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from guard.backends.onnx_runtime import OnnxGraph, runtime_errors
from guard.bundle.manifest import ModelSpec
from guard.bundle.preprocessing import Preprocessing
from guard.tensors import Array
from guard.verification.perturbations import ORDERS, SHORTFALL, FeatureLimits, steepest_move
from guard.verification.slices import Work, finish

RIVALS = 4
LINEAR_RIVALS = 64  # One step is exact for a linear model, so no rival is passed over.
STEPS = 10
# A rival is tried unless its gap is over this many times the most that a step has closed.
_RIVAL_HOPE = 2.0
_STEP_HOPE = 0.5
_MOMENTUM = 0.5
_VALUES_AT_ONCE = 1 << 16


@dataclass
class _Search:
    """The attack's state for some rows. Features are flat, and a step is in units of the norm."""

    batch: Array
    data: Array
    down: Array
    up: Array
    error: Array
    decision: Array
    origin: Array  # What the rule's gaps keep of that decision.
    eps: float
    found: Array
    example: Array
    # The step that came nearest to a flip so far, with its scores and its least gap.
    step: Array
    scores: Array
    lead: Array


class GradientAttack:
    """The gradient attack that a server runs.

    A row costs one gradient and one pass of the model for each rival and step.
    """

    def __init__(
        self,
        backward: bytes,
        logits: Callable[[Array], Array],
        spec: ModelSpec,
        preprocessing: Preprocessing,
        norm: str,
        device: str = "cpu",
        threads: int | None = None,
        is_linear: bool = False,
    ) -> None:
        self._backward = OnnxGraph(
            backward, fixed_batch=spec.fixed_batch, threads=threads, device=device
        )
        self._is_linear = is_linear
        self.logits = logits
        self._spec = spec
        self.rule = spec.decision
        self._order = ORDERS[norm]
        self._features = FeatureLimits.of(preprocessing, np.float32)
        self._per_scale = np.divide(
            1,
            self._features.scale,
            where=self._features.scale > 0,
            out=np.zeros_like(self._features.scale),
        )
        self._kind = spec.decision.kind
        self._to_logits = (
            None if self._kind.scores_are_logits else self.rule.affine(spec.classes)[0].T
        )
        self._first_own_logit = spec.classes - self._own_logits()

    def examples(self, batch: Array, logits: Array, eps: float) -> tuple[Array, Array]:
        """Which rows have an example within `eps`, and the batch with those rows replaced."""
        return finish(self.seeking(batch, logits, eps))

    def seeking(self, batch: Array, logits: Array, eps: float) -> Work[tuple[Array, Array]]:
        """`examples` as work that pauses before each run of a graph."""
        found = np.zeros(len(batch), bool)
        example = batch.copy()
        flat = example.reshape(len(batch), len(self._features.mean))
        usable = np.isfinite(flat).all(axis=1) & np.isfinite(logits).all(axis=1)
        rows = np.flatnonzero(usable & ~self.rule.exempt(self.rule.decide(logits)))
        count = max(1, _VALUES_AT_ONCE // flat.shape[1])
        for start in range(0, len(rows), count):
            some = rows[start : start + count]
            search = self._start(flat[some], logits[some], eps * SHORTFALL)
            closed = yield from self._try_rivals(search)
            yield from self._refine(search, closed)
            found[some] = search.found
            flat[some] = search.example
        return found, example

    def _start(self, batch: Array, logits: Array, eps: float) -> _Search:
        features = self._features
        data = features.in_data_units(batch).astype(np.float32, copy=False)
        down, up = (room * self._per_scale for room in features.room(data, eps))
        error = features.error(data, eps)
        if batch.dtype == np.float16:
            error += np.finfo(np.float16).eps * (
                np.abs(data - features.mean) + eps * features.scale
            )
        scores = self.rule.scores(logits).copy()
        return _Search(
            batch,
            data,
            down,
            up,
            error,
            self.rule.decide(logits),
            self._kind.origin(scores),
            eps,
            found=np.zeros(len(batch), bool),
            example=batch.copy(),
            step=np.zeros_like(data),
            scores=scores,
            lead=np.full(len(batch), np.inf, np.float32),
        )

    def _try_rivals(self, search: _Search) -> Work[Array]:
        """Step toward each near rival. Returns the most that a step closed of each row's gaps."""
        scores = search.scores.copy()
        gaps = self._kind.gaps(search.origin, scores)
        untried = gaps.copy()  # The least that has been seen of each.
        closed = np.zeros(len(gaps), np.float32)
        for turn in range(LINEAR_RIVALS if self._is_linear else RIVALS):
            rival = untried.argmin(axis=1)
            gap = gaps[np.arange(len(gaps)), rival]
            hopeful = np.isfinite(untried.min(axis=1)) & (
                (gap <= _RIVAL_HOPE * closed) | (turn == 0 or self._is_linear)
            )
            rows = np.flatnonzero(hopeful & ~search.found)
            if not len(rows):
                break
            yield
            weights = self._weights(search.origin[rows], rival[rows], scores[rows])
            step = self._steepest(search, rows, self._gradient(search.data[rows], weights))
            yield
            after = self._kind.gaps(search.origin[rows], self._visit(search, rows, step))
            closed[rows] = np.fmax(closed[rows], np.fmax.reduce(gaps[rows] - after, axis=1))
            untried[rows] = np.where(np.isinf(untried[rows]), np.inf, np.fmin(untried[rows], after))
            untried[rows, rival[rows]] = np.inf
        return closed

    def _refine(self, search: _Search, closed: Array) -> Work[None]:
        rows = np.flatnonzero(~search.found & (search.lead <= _STEP_HOPE * closed))
        step, scores = search.step[rows], search.scores[rows]
        direction = np.zeros_like(step)
        for number in range(STEPS):
            if not len(rows):
                break
            yield
            origin = search.origin[rows]
            weights = self._weights(origin, self._kind.gaps(origin, scores).argmin(axis=1), scores)
            point = search.data[rows] + step * self._features.scale
            direction = _MOMENTUM * direction + self._gradient(point, weights)
            step += (self._steepest(search, rows, direction) - step) * (2 / (number + 3))
            yield
            scores = self._visit(search, rows, step)
            going = ~search.found[rows] & (
                search.lead[rows] <= _STEP_HOPE * closed[rows] / (number + 2) ** 1.5
            )
            rows, step, scores, direction = (
                each[going] for each in (rows, step, scores, direction)
            )

    def _steepest(self, search: _Search, rows: Array, gradient: Array) -> Array:
        """The step that lowers a linear function with this gradient the most."""
        room = np.where(gradient > 0, search.down[rows], search.up[rows])
        move = steepest_move(np.abs(gradient), room, search.eps, self._order)
        step: Array = np.copysign(move, -gradient)
        return step

    def _visit(self, search: _Search, rows: Array, step: Array) -> Array:
        """Run the served model after these steps, note what it shows, and return its scores."""
        features = self._features
        size = np.abs(step) * features.scale
        # Each move stops short by what rounding may add.
        size = np.where(features.whole, np.floor(size), np.maximum(size - search.error[rows], 0))
        moved = search.batch[rows] + np.copysign(size, step) / features.std
        moved = moved.astype(search.batch.dtype, copy=False)
        logits = self.logits(moved.reshape(-1, *self._spec.input.row_shape))
        flipped = self.rule.flipped(search.decision[rows], self.rule.decide(logits))
        flipped &= np.isfinite(logits).all(axis=1) & np.isfinite(moved).all(axis=1)
        search.found[rows[flipped]] = True
        search.example[rows[flipped]] = moved[flipped]

        scores = self.rule.scores(logits)
        lead = self._kind.lead(search.origin[rows], scores)
        nearer = (lead < search.lead[rows]) & ~flipped
        search.lead[rows[nearer]] = lead[nearer]
        search.step[rows[nearer]] = step[nearer]
        search.scores[rows[nearer]] = scores[nearer]
        return scores

    def _weights(self, origin: Array, rival: Array, scores: Array) -> Array:
        """The gradient of each rival's gap by the model's own logits."""
        weights = self._kind.weights(origin, rival, scores)
        if self._to_logits is not None:
            weights = weights @ self._to_logits
        return np.ascontiguousarray(weights[:, self._first_own_logit :])

    def _gradient(self, data: Array, weights: Array) -> Array:
        _, gradient = self._backward.run(data, weights).values()
        scaled: Array = np.nan_to_num(gradient * self._features.scale, False, 0, 0, 0)
        return scaled

    def _own_logits(self) -> int:
        """How many logits the graph has. Two classes may have one, z, which stands for (0, z)."""
        if self._spec.classes > 2:
            return self._spec.classes
        data = self._features.mean[None]
        try:
            logits, _ = self._backward.run(data, np.ones((1, 2), np.float32)).values()
        except runtime_errors():  # It takes one weight.
            return 1
        return logits.size
