"""Comparing an upstream's replies with those of the bundle's copy of the model.

A cheap copy runs on every covered row. A costly one gets a share of the time, and so checks a
random sample; light traffic fits in that time whole. A request that is sampled waits for its check.

A row that agrees is scored from the copy's logits. A row outside the sample is scored from the
reply, where a saturated or rounded probability errs toward brittle. A row that differs is
uncovered, as `reply_mismatch`.
"""

import time
from typing import NamedTuple

import numpy as np

from guard.detection.activations import recover_logits
from guard.detection.agreement import Outputs
from guard.detection.model_copy import CHEAP_SECONDS, ModelCopy
from guard.detection.verdicts import as_logits
from guard.server.core.batching import INLINE_SECONDS, Batcher
from guard.tensors import Array

# By whether flagged rows are rejected or replaced: the most that a row may take for all to be
# checked, in seconds, and otherwise the sample's share of the time.
_EVERY_ROW_SECONDS = {False: 0.0002, True: CHEAP_SECONDS}
_SHARE_OF_TIME = {False: 0.02, True: 0.1}
_BURST_SECONDS = 0.1  # The most that a costly copy adds to one request, beyond a single row.
_SHARE_OF_DEADLINE = 0.5
_NO_ROWS = np.empty(0, np.intp)


class Checked(NamedTuple):
    """A reply's logits, and the indices of the rows on which it differs from the copy."""

    logits: Array  # The copy's where the two agree, since a rounded probability loses them.
    mismatched: Array = _NO_ROWS
    past_rounding: Array = _NO_ROWS  # The others differ only in how they break a tie.


class ReplyChecks:
    """Checks one model's replies. `acts` says that flagged rows are rejected or replaced."""

    def __init__(self, copy: ModelCopy, acts: bool) -> None:
        self.checks_every_row = copy.seconds <= _EVERY_ROW_SECONDS[acts]
        self._share = _SHARE_OF_TIME[acts]
        self._copy = copy
        self._model = copy.model
        self._batcher = Batcher(copy.outputs, lambda _: None)
        self._rng = np.random.default_rng()
        self._most_credit = self._credit = max(_BURST_SECONDS, copy.seconds)
        self._credited = time.monotonic()

    def sample(self, rows: Array, seconds_left: float | None) -> Array:
        """A random choice among `rows`, of as many as a costly copy has time for."""
        now = time.monotonic()
        self._credit = min(self._most_credit, self._credit + self._share * (now - self._credited))
        self._credited = now
        seconds = self._credit
        if seconds_left is not None:
            seconds = min(seconds, _SHARE_OF_DEADLINE * max(seconds_left, 0))
        count = min(len(rows), int(seconds / self._copy.seconds))
        self._credit -= count * self._copy.seconds
        if 0 < count < len(rows):
            return np.sort(self._rng.choice(rows, count, replace=False))
        return rows[:count]

    async def check(self, batch: Array, scores: Array, error: float, rows: Array) -> Checked:
        """Compare these `rows` of a reply's `scores`, each of which may be off by `error`."""
        if not len(rows):
            return Checked(self.recovered(scores, error))
        is_whole = len(rows) == len(batch)
        own = await self._run(batch if is_whole else batch[rows])
        if (
            is_whole
            and scores.dtype == own.scores.dtype
            and scores.tobytes() == own.scores.tobytes()
        ):
            return Checked(own.logits)
        logits = self.recovered(scores, error).copy()
        if logits.shape[1] != self._model.classes:
            return Checked(logits, rows, rows)
        differences = self._copy.agreement.difference(scores[rows], own, error)
        agrees = is_close = differences <= self._copy.tolerance
        if self._model.activation == "other":  # Its scores give no decision.
            logits[rows] = own.logits
        else:
            decide = self._model.decision.decide
            with np.errstate(invalid="ignore"):
                same = decide(logits[rows]) == decide(own.logits)
            agrees = is_close & same.reshape(len(rows), -1).all(axis=1)
            logits[rows[agrees]] = own.logits[agrees]
        worst_first = (-differences).argsort(kind="stable")[: (~is_close).sum()]
        return Checked(logits, rows[~agrees], rows[worst_first])

    def recovered(self, scores: Array, error: float) -> Array:
        """The logits that `scores` show by themselves."""
        return as_logits(recover_logits(scores, self._model.activation, error))

    async def _run(self, batch: Array) -> Outputs:
        if len(batch) * self._copy.seconds <= INLINE_SECONDS:
            return self._copy.outputs(batch)
        parts = [outputs.take(rows) async for outputs, rows in self._batcher.in_chunks(batch)]
        return Outputs(*map(np.concatenate, zip(*parts, strict=True)))
