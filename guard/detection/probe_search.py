"""Makes the probes by which a sidecar recognises its model, from that model alone.

Another model shows itself where probabilities have not saturated, so half of the probes lie near
the decision boundary. Trees change only at their splits, so theirs also lie on both sides of those.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from guard.bundle.decision import DecisionRule
from guard.detection.domain import Domain, centre_and_spread
from guard.detection.probes import StoredProbes
from guard.detection.verdicts import logit_margin
from guard.tensors import Array
from guard.verification.perturbations import CONVERSION_ERROR
from guard.verification.trees.forest import Forest

_LEAST_PROBES, _MOST_PROBES, _MOST_FOR_SPLITS = 8, 256, 768
_MOST_VALUES = 1 << 19  # In all probes of a kind.
_PASSES_A_PROBE = 8
_LEAST_HALVINGS, _MOST_HALVINGS = 3, 14
_LADDER = 4.0 ** np.arange(-25, 1)  # The steps that measure a feature, as shares of the largest.
_POINTS_A_FEATURE = 6
_AFAR, _LEAST_SHIFT = (3000, 300, 30, 30), 3  # In spreads.
_STEP_SHARE = 1e-3  # Of that distance, for a gradient.
_CONE_MISFIT = 0.1  # Of the logits.
_SPLITS_A_PROBE = 6
_TRIES_A_SPLIT = 3
_CLEARANCE = 8 * CONVERSION_ERROR  # From a split, which a native library may hold in float64.
_SHARE_WITH_MISSING = 8  # One probe in this many.


class Scales(NamedTuple):
    """Where each feature's values lie, as the model takes them: [features] each."""

    centre: Array
    spread: Array


class ProbeSearch:
    """Makes probes with `logits_of`, which runs the model, on about `passes` rows in all."""

    def __init__(
        self,
        domain: Domain,
        stored: StoredProbes,
        forest: Forest | None,
        rule: DecisionRule,
        logits_of: Callable[[Array], Array],
        passes: int,
    ) -> None:
        self._domain = domain
        self._stored = stored
        self._forest = forest
        self._rule = rule
        self._logits_of = logits_of
        self._passes = passes
        self._rng = np.random.default_rng(0)
        self.scales = self._find_scales()

    def probes(self) -> Array:
        """The probes as the model's tensor: the stored ones, and then the others in random order.

        So any first few are a fair sample. Those with missing values come last, so that an upstream
        that refuses them answers the rest.
        """
        rng, domain = self._rng, self._domain
        affordable = min(self._passes // _PASSES_A_PROBE, _MOST_VALUES // domain.size)
        count = max(_LEAST_PROBES, min(affordable, _MOST_PROBES))
        rows = self._around_the_boundary(count)
        if self._forest is not None:
            count = max(_LEAST_PROBES, min(affordable, _MOST_FOR_SPLITS))
            rows = np.vstack([rows, self._beside_splits(self._forest, rows, count)])
        rows = rng.permutation(rows)
        with_missing = rows[-(len(rows) // _SHARE_WITH_MISSING) :]
        share = rng.uniform(0.1, 0.6, (len(with_missing), 1))
        with_missing[(rng.random(with_missing.shape) < share) & domain.may_be_missing] = np.nan
        return domain.valid(np.vstack([self._stored.inputs.reshape(-1, domain.size), rows]))

    def _find_scales(self) -> Scales:
        """Each feature's centre and spread: from the data, the splits, the bounds or the logits."""
        domain, stored = self._domain, self._stored
        known = np.empty((2, domain.size))
        known[0], known[1] = stored.centre, stored.spread

        def fill(found: Array) -> None:
            np.copyto(known, found, where=np.isnan(known) & np.isfinite(found))

        if self._forest is not None:
            fill(_scales_of_splits(self._forest, domain.size))
        with np.errstate(invalid="ignore"):
            fill(np.array([(domain.low + domain.high) / 2, (domain.high - domain.low) / 3]))
        is_guessed = np.isnan(known[0])
        is_guessed[list(domain.categories)] = False
        fill(np.array([domain.origin, np.full(domain.size, np.nan)]))
        largest = float(np.nanmax(np.abs(stored.inputs), initial=1))
        affordable = min(self._passes, 2 * _MOST_VALUES // domain.size)
        if 0 < len(unknown := np.flatnonzero(np.isnan(known[1]))) * len(_LADDER) <= affordable:
            known[1, unknown] = self._sensitive_steps(known[0], unknown, largest * _LADDER)
        scales = Scales(known[0], np.nan_to_num(known[1], nan=largest / 2))
        guessed = np.flatnonzero(is_guessed)
        if 0 < _POINTS_A_FEATURE * len(guessed) ** 2 <= affordable:
            for radius in _AFAR:
                scales.centre[guessed] += self._shift_to_apex(scales, guessed, radius)
        return scales

    def _shift_to_apex(self, scales: Scales, features: Array, radius: float) -> Array | float:
        """How far these features' data lies from their guessed centre, as years lie from 0.

        From afar, a linear model or a ReLU network is a cone with its apex c near its data: each
        logit is about `gradient @ (x - c)`. Any other model fits that badly, and is not moved.
        """
        centre, spread = scales
        count, size = _POINTS_A_FEATURE * len(features), len(centre)
        step = np.maximum(_STEP_SHARE * radius * spread, self._domain.whole)
        points = np.tile(centre, (count, len(features) + 1, 1))
        points[..., features] += (
            radius * spread[features] * self._rng.standard_normal((count, 1, len(features)))
        )
        points[:, 1 + np.arange(len(features)), features] += step[features]
        tensor = self._domain.valid(points.reshape(-1, size))
        logits = self._logits_of(tensor).reshape(*points.shape[:2], -1).astype(np.float64)
        points = ((tensor.reshape(points.shape) - centre) / spread)[..., features]
        steps = (points[:, 1:] - points[:, :1]).sum(axis=2)[:, None]
        with np.errstate(all="ignore"):
            logits -= logits.mean(axis=2, keepdims=True)
            gradients = (logits[:, 1:] - logits[:, :1]).swapaxes(1, 2) / np.where(steps, steps, 1)
            heights = (gradients @ points[:, 0, :, None])[..., 0] - logits[:, 0]
        if not np.isfinite(heights).all():
            return 0
        shift = np.linalg.lstsq(gradients.reshape(-1, len(features)), heights.ravel(), 1e-2)[0]
        misfit = np.median(np.abs(gradients @ shift - heights))
        fits = misfit < _CONE_MISFIT * np.median(np.abs(logits[:, 0]))
        return shift * spread[features] if fits and np.abs(shift).max() > _LEAST_SHIFT else 0

    def _sensitive_steps(self, centre: Array, features: Array, steps: Array) -> Array:
        """For each feature, the least of the rising `steps` that moves a logit by about 1.

        Where none does, it is the least that has half of the largest effect.
        """
        rows = np.tile(centre, (len(features), len(steps), 1))
        rows[np.arange(len(features)), :, features] += steps
        logits = self._logits(np.vstack([centre, *rows]))
        with np.errstate(invalid="ignore"):
            moved = np.nan_to_num(np.abs(logits[1:] - logits[0]).max(axis=1), posinf=0)
        moved = moved.reshape(len(features), len(steps))
        enough = (moved.max(axis=1, keepdims=True) / 2).clip(max=0.5)
        return np.asarray(steps[np.where(enough[:, 0] > 0, (moved >= enough).argmax(axis=1), -1)])

    def _around_the_boundary(self, count: int) -> Array:
        """Random rows, half of them moved by bisection to where another decision begins."""
        rng = self._rng
        halvings = int(np.clip(2 * (self._passes // count - 2), _LEAST_HALVINGS, _MOST_HALVINGS))
        # The far rows find decisions that are rare, or that lie away from a guessed centre.
        near, far = rng.uniform(-1.5, 0.5, count), rng.uniform(0, max(1, halvings - 4), count)
        drawn = self._domain.draw(*self.scales, 2 ** np.concatenate([near, far]), rng)
        drawn = drawn.reshape(len(drawn), -1).astype(np.float64)
        decisions = self._decide(drawn)
        _, kinds, sizes = np.unique(decisions, axis=0, return_inverse=True, return_counts=True)
        rows, half = drawn[:count], count // 2
        if len(sizes) == 1:
            return rows
        # Each decision is as likely an end, so that each class's probability is large somewhere.
        chances = (kinds[:half, None] != kinds) / sizes[kinds]
        ends = np.array([rng.choice(len(drawn), p=each / each.sum()) for each in chances])
        outside, inside = rows[:half], drawn[ends]
        for _ in range(halvings):
            middle = (outside + inside) / 2
            has_arrived = (self._decide(middle) == decisions[ends]).all(axis=1, keepdims=True)
            outside = np.where(has_arrived, outside, middle)
            inside = np.where(has_arrived, middle, inside)
        return np.vstack([inside, rows[half:]])

    def _beside_splits(self, forest: Forest, starts: Array, count: int) -> Array:
        """Rows that reach a split, with its feature just on one side: the shallowest splits first.

        Each row is aimed at several in turn, and keeps as much of the earlier as the later allow.
        """
        paths = _Paths(forest)
        if not len(sides := paths.sides()):
            return starts[:0]
        count = min(count, _SPLITS_A_PROBE * len(sides))
        aims = np.resize(sides, (_SPLITS_A_PROBE, count))
        tries = []
        for _ in range(_TRIES_A_SPLIT):
            rows = starts[self._rng.integers(len(starts), size=count)]
            for nodes in aims[::-1]:
                paths.lead(rows, self._rng.permutation(nodes) if len(nodes) > len(sides) else nodes)
            tries.append(rows)
        logits = self._logits(np.vstack(tries))
        gaps = logit_margin(self._rule.decision_scores(logits)).reshape(len(tries), count)
        least_saturated: Array = np.array(tries)[gaps.argmin(axis=0), np.arange(count)]
        return least_saturated

    def _logits(self, rows: Array) -> Array:
        return self._logits_of(self._domain.valid(rows))

    def _decide(self, rows: Array) -> Array:
        with np.errstate(invalid="ignore"):
            return self._rule.decide(self._logits(rows)).reshape(len(rows), -1)


class _Paths:
    """Moves rows so that they reach given nodes. Splits on categories are left to chance."""

    def __init__(self, forest: Forest) -> None:
        nodes = np.arange(len(forest.left))
        splits = nodes[forest.left != nodes]
        left = forest.left[splits]
        self._parent = nodes.copy()  # A root is its own.
        self._parent[left] = self._parent[left + 1] = splits
        # For each child of an ordered split: its column, and the limit that the split sets on it.
        self._column = np.zeros(len(nodes), np.intp)
        self._least, self._most = np.full(len(nodes), -np.inf), np.full(len(nodes), np.inf)
        splits = _ordered_splits(forest)
        left, cut = forest.left[splits], forest.cut[splits]
        self._column[left] = self._column[left + 1] = forest.columns[forest.feature[splits]]
        below, above = forest.end[cut], forest.start[cut + 1]
        room = _CLEARANCE * (np.abs(below) + _typical_sizes(forest, splits))
        self._most[left] = np.maximum(below - room, below / 2 + forest.start[cut] / 2)
        self._least[left + 1] = np.minimum(above + room, above / 2 + forest.end[cut + 1] / 2)

    def sides(self) -> Array:
        """The children of the ordered splits, from the roots down."""
        children = np.flatnonzero(np.isfinite(self._least) | np.isfinite(self._most))
        depth, above = np.zeros(len(children), int), children
        while (rises := self._parent[above] != above).any():
            depth += rises
            above = self._parent[above]
        return children[depth.argsort(kind="stable")]

    def lead(self, rows: Array, nodes: Array) -> None:
        """Change each row so that it reaches its node, and only just passes the last split."""
        each = np.arange(len(rows))
        least, most = self._least[nodes], self._most[nodes]
        rows[each, self._column[nodes]] = np.where(np.isfinite(least), least, most)
        while (self._parent[nodes] != nodes).any():
            nodes = self._parent[nodes]
            cells = each, self._column[nodes]
            rows[cells] = rows[cells].clip(self._least[nodes], self._most[nodes])


def _ordered_splits(forest: Forest) -> Array:
    """The nodes that split on a threshold, and not on categories or on missing values."""
    splits = np.flatnonzero(forest.left != np.arange(len(forest.left)))
    feature, cut = forest.feature[splits], forest.cut[splits]
    is_inner = (cut >= forest.first_cell[feature]) & (cut + 1 < forest.first_cell[feature + 1])
    return np.asarray(splits[forest.ordered[feature] & is_inner])


def _typical_sizes(forest: Forest, splits: Array) -> Array:
    """For each split, the size of its feature's values, which a scaler's rounding goes by."""
    sizes = np.nansum(np.abs(_scales_of_splits(forest, forest.columns.max(initial=0) + 1)), axis=0)
    return np.asarray(sizes[forest.columns[forest.feature[splits]]])


def _scales_of_splits(forest: Forest, size: int) -> Array:
    """[2, size]: the centre and the spread of each column's thresholds, or NaN."""
    scales = np.full((2, size), np.nan)
    splits = _ordered_splits(forest)
    features, thresholds = forest.feature[splits], forest.start[forest.cut[splits] + 1]
    for feature in np.unique(features):
        centre, spread = centre_and_spread(thresholds[features == feature])
        scales[:, forest.columns[feature]] = centre, spread or abs(centre) or np.nan
    return scales
