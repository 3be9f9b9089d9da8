"""Explains a confirmed row of a table: the changes that its example needs, in the user's units.

A search in Linf moves columns for free, so an example has changes that do nothing. They are taken
back until no single one can be. A one-hot group is one change, and a derived column is none.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress

import numpy as np

from guard.bundle.manifest import ModelSpec
from guard.bundle.preprocessing import Preprocessing
from guard.tensors import DTYPES, Array
from guard.verification.slices import Work
from guard.verification.tolerances import Tolerances, same

_ROUNDS = 64
# The limits for one row in one round. With more changes than trials, a trial takes back several.
_VALUES_IN_A_ROUND, _FEWEST_TRIALS = 1 << 20, 16
_VALUES_IN_A_STEP, _TRIALS_IN_A_STEP = 1 << 16, 512
_NUDGES = 8
_DIGITS = 9  # They tell any two float32 apart.
_TINY = 1e-6
# A shortened value is a multiple of a power of ten: the greatest that is at most this share of its
# column's tolerance, or one of the next few.
_COARSEST, _FINER = 0.04, 10.0 ** np.arange(6).repeat(2)
_MOST_SHORTENED = 16  # Of one row's changes.
_SLACK = 1e-9  # For the rounding of decimals in float64, as a share of the radius or of a step.


@dataclass(frozen=True)
class Change:
    """One column's change, with its values as the user would write them."""

    feature: str
    before: str
    after: str

    def __str__(self) -> str:
        return f"{self.feature} {self.before} to {self.after}"


def as_reasons(changes: Iterable[Change]) -> str:
    """A row's `guard_reasons`, such as "age, job"."""
    return ", ".join(change.feature for change in changes)


def as_explanation(changes: Iterable[Change]) -> str:
    """A row's `guard_explanation`, such as "age 29 to 30; job fixed to part-time"."""
    return "; ".join(map(str, changes))


def in_words(tolerances: Tolerances, x: Array, y: Array) -> list[list[Change]]:
    """Each row's changes from `x` to `y`, which are rows of the `tolerances`, by column."""
    changes: list[list[Change]] = [[] for _ in x]
    for row, place in np.argwhere(tolerances.changed(x, y)).tolist():
        cells = (_cell(tolerances, place, each.item(row, place)) for each in (x, y))
        changes[row].append(Change(tolerances.names[place], *cells))
    return changes


def _cell(tolerances: Tolerances, place: int, value: float) -> str:
    """A value as the user would write it, with an exponent if it is tiny."""
    text = tolerances.cell(place, value)
    return repr(float(text)) if 0 < abs(value) < _TINY else text


def of_stored_rows(preprocessing: Preprocessing) -> Tolerances:
    """The tolerances of a model that would take rows flat, and with their values as stored."""
    shape = (math.prod(preprocessing.row_shape),)
    plain = replace(preprocessing, row_shape=shape, mean=(0,), std=(1,), axis=0)
    return Tolerances(plain, DTYPES["FP32" if plain.origin is None else "FP64"])


def taken_back(tolerances: Tolerances, batch: Array, example: Array, undone: Array) -> Array:
    """The flat tensor `example` without the changes that `undone` marks. Derived columns follow."""
    undone = undone.copy()
    for _, places in tolerances.groups:
        undone[:, places] = undone[:, places[:1]]
    tensor = np.where(undone, batch, example)
    if not tolerances.relations.derived:
        return tensor
    x = tolerances.rows(batch)
    followed = tolerances.tensor(batch, x, tolerances.follow(x, tolerances.rows(tensor)))
    return np.where(tolerances.is_derived, followed, tensor)


def nudged(rows: Array, tensor_of: Callable[[Array], Array], before: Array, after: Array) -> Array:
    """Float32 `rows`, moved on until their tensor is at least as far from `before` as `after` is.

    An example for trees lies on a threshold, so a conversion's rounding can undo it.
    """
    way = np.sign(after - before)
    for _ in range(_NUDGES):
        if not (is_short := (tensor_of(rows) - after) * way < 0).any():
            break
        further = np.nextafter(rows, np.copysign(np.inf, way).astype(np.float32))
        rows = np.where(is_short, further, rows)
    return rows


def _decimals(exact: Array, room: Array) -> Array:
    """The decimals to try for each value, which `exact` repeats once for each of `_FINER`.

    They go from coarse to fine, and at each length the nearer neighbour comes before the other.
    """
    scale = np.resize(_FINER, len(exact)) * 10 ** -np.floor(np.log10(_COARSEST * room))
    whole = np.rint(exact * scale)
    whole[1::2] += np.where(exact < whole / scale, -1, 1)[1::2]
    return np.array([float(f"{each:.12g}") for each in (whole / scale + 0.0).tolist()])


class Explainer:
    """Explains the examples of one model. `logits` runs it, and judges every trial."""

    def __init__(
        self, spec: ModelSpec, preprocessing: Preprocessing, logits: Callable[[Array], Array]
    ) -> None:
        self._rule, self._shape = spec.decision, spec.input.row_shape
        self._preprocessing, self._logits = preprocessing, logits
        self._tolerances = (
            Tolerances(preprocessing, spec.input.dtype)
            if len(preprocessing.row_shape) == 1
            else of_stored_rows(preprocessing)
        )
        width = math.prod(self._shape)
        self._most_trials = max(_FEWEST_TRIALS, _VALUES_IN_A_ROUND // width)
        self._step = max(1, min(_TRIALS_IN_A_STEP, _VALUES_IN_A_STEP // width))

    def pruning(self, batch: Array, example: Array, decision: Array) -> Work[Array]:
        """Each `example` with only the changes that it needs to flip its row from the `decision`.

        What a row is left with does not depend on the other rows.
        """
        flat, pruned = batch.reshape(len(batch), -1), example.reshape(len(batch), -1).copy()
        for start in range(0, len(batch), self._step):
            some = slice(start, start + self._step)
            yield from self._pruning(flat[some], pruned[some], decision[some])
        return pruned.reshape(batch.shape)

    def shortening(
        self, batch: Array, example: Array, decision: Array, eps: float, order: float
    ) -> Work[Array]:
        """Each `example` with short decimals, wherever it then still flips its row within `eps`.

        `order` is the norm's. An example for trees lies a hair past a split, at 9.500000000000002.
        """
        flat, short = batch.reshape(len(batch), -1), example.reshape(len(batch), -1).copy()
        step = max(1, self._step // len(_FINER))
        for start in range(0, len(batch), step):
            some = slice(start, start + step)
            yield from self._shortening(flat[some], short[some], decision[some], eps, order)
        return short.reshape(batch.shape)

    def changes(self, batch: Array, example: Array) -> list[list[Change]]:
        """Each row's changes in words, in the order of the table's columns."""
        tolerances, preprocessing = self._tolerances, self._preprocessing
        x, y = tolerances.rows(batch), tolerances.rows(example)
        if preprocessing.normalises:
            origin, is_kept = np.array(preprocessing.origin or 0), same(x, y)
            is_number = ~(tolerances.is_whole | tolerances.is_listed)
            far = nudged((y - origin).astype(np.float32), preprocessing.normalise, batch, example)
            x = np.where(is_number, self._shortest(x, batch), x)
            y = np.where(is_kept, x, np.where(is_number, self._shortest(far + origin, example), y))
        return in_words(tolerances, x, y)

    def changed_columns(self, batch: Array, example: Array) -> list[list[Change]]:
        """As `changes`, but without the values, which take most of the time."""
        tolerances = self._tolerances
        changed = tolerances.changed(tolerances.rows(batch), tolerances.rows(example))
        return [list(compress(self._bare_changes, row)) for row in changed.tolist()]

    @cached_property
    def _bare_changes(self) -> list[Change]:
        return [Change(name, "", "") for name in self._tolerances.names]

    def _pruning(self, batch: Array, example: Array, decision: Array) -> Work[None]:
        """Prune `example` in place.

        Each round tries taking back each change alone, and then as many as can go together.
        """
        tolerances, rule = self._tolerances, self._rule
        origin = rule.kind.origin(rule.scores(self._logits(batch.reshape(-1, *self._shape))))
        x = tolerances.rows(batch)

        def trying(rows: Array, ranks: Array, first: Array, last: Array) -> Work[Array]:
            """Each trial takes back the changes of its row whose rank is from `first` to `last`.

            The result is the gap that is left to another decision, or infinity without a flip.
            """
            gaps = np.empty(len(rows))
            for start in range(0, len(rows), self._step):
                yield
                some = slice(start, start + self._step)
                own = rows[some]
                undone = (first[some, None] <= ranks[own]) & (ranks[own] <= last[some, None])
                trials = taken_back(tolerances, batch[own], example[own], undone)
                logits = self._logits(trials.reshape(-1, *self._shape))
                flips = rule.flipped(decision[own], rule.decide(logits))
                flips &= np.isfinite(logits).all(axis=1)
                if tolerances.relations.has_formulas:
                    flips &= tolerances.keeps(x[own], tolerances.rows(trials))
                gap = rule.kind.gaps(origin[own], rule.scores(logits)).min(axis=1)
                gaps[some] = np.where(flips, np.nan_to_num(gap), math.inf)
            return gaps

        is_open = np.ones((len(batch), 1), bool)
        for _ in range(_ROUNDS):
            changed = tolerances.changed(x, tolerances.rows(example))
            counts = changed.sum(axis=1, keepdims=True)
            if not (changed := changed & is_open & (counts > 1)).any():
                return
            # Each change is a block of its own, unless its row has too many.
            sizes = np.maximum(1, -(-counts // self._most_trials))
            blocks = np.where(changed, (changed.cumsum(axis=1) - 1) // sizes, -1)
            numbers = np.arange(blocks.max() + 1)
            rows, block = np.nonzero(numbers <= blocks.max(axis=1, keepdims=True))
            gaps = np.full((len(batch), len(numbers)), math.inf)
            gaps[rows, block] = yield from trying(rows, blocks, block, block)

            # The blocks that can go, from the one that does least to flip the row.
            spare = np.isfinite(gaps).sum(axis=1, keepdims=True)
            order = gaps.argsort(axis=1, kind="stable").argsort(axis=1)
            ranks = np.where(changed, np.take_along_axis(order, blocks, axis=1), len(numbers))
            can_go = (numbers < spare) & (numbers == 0)
            rows, last = np.nonzero((numbers < spare) & (numbers > 0))
            can_go[rows, last] = np.isfinite((yield from trying(rows, ranks, 0 * last, last)))
            undone = ranks <= np.where(can_go, numbers, -1).max(axis=1, keepdims=True)
            is_open = spare > 0
            example[:] = np.where(is_open, taken_back(tolerances, batch, example, undone), example)

    def _shortening(
        self, batch: Array, example: Array, decision: Array, eps: float, order: float
    ) -> Work[None]:
        """Shorten `example` in place. Each round tries a few decimals for one change in a row."""
        tolerances, rule = self._tolerances, self._rule
        x, y = tolerances.rows(batch), tolerances.rows(example)
        is_number = ~(tolerances.is_whole | tolerances.is_listed | np.isnan(y))
        is_open = tolerances.changed(x, y) & is_number
        ranks = np.where(is_open, is_open.cumsum(axis=1), 0)
        radius = np.fmax(eps, np.linalg.norm(tolerances.costs(x, y), order, axis=1))
        ends = tolerances.ends(x, radius[:, None])
        low = np.where(np.isnan(x), tolerances.span[0], tolerances.low)
        high = np.where(np.isnan(x), tolerances.span[1], tolerances.high)
        room = np.where(np.isnan(x), high - low, np.abs(np.where(y < x, *ends) - x))
        for rank in range(1, min(ranks.max(), _MOST_SHORTENED) + 1):
            yield
            rows, places = (each.repeat(len(_FINER)) for each in np.nonzero(ranks == rank))
            moved = tolerances.rows(example[rows])
            cells = np.arange(len(rows)), places
            exact, step = moved[cells], tolerances.step[places]
            with np.errstate(all="ignore"):
                short = _decimals(exact, room[rows, places])
            fits = (low[rows, places] <= short) & (short <= high[rows, places])
            fits &= (step == 0) | (np.abs(short - exact) <= _SLACK * step)
            before, moved[cells] = moved.copy(), np.where(fits, short, exact)
            trials = tolerances.tensor(example[rows], before, tolerances.follow(before, moved))
            moved = tolerances.rows(trials)
            sizes = np.linalg.norm(tolerances.costs(x[rows], moved), order, axis=1)
            fits &= (sizes <= radius[rows] * (1 + _SLACK)) & tolerances.keeps(x[rows], moved)
            logits = self._logits(trials.reshape(-1, *self._shape))
            fits &= rule.flipped(decision[rows], rule.decide(logits))
            (passed,) = np.nonzero(fits & np.isfinite(logits).all(axis=1))
            done, first = np.unique(rows[passed], return_index=True)
            example[done] = trials[passed[first]]

    def _shortest(self, rows: Array, tensor: Array) -> Array:
        """`rows` with the fewest digits that still normalise to the `tensor`, where any do."""
        preprocessing = self._preprocessing
        origin = np.array(preprocessing.origin or 0)
        size = np.abs(rows) + np.abs(preprocessing.mean) + np.abs(preprocessing.std)
        power, shortest = np.ceil(np.log10(size)), rows
        for digits in range(_DIGITS, -1, -1):
            scale = 10 ** (digits - power)
            rounded = np.rint(rows * scale) / scale + 0.0  # The sum drops the sign of -0.
            fits = preprocessing.normalise((rounded - origin).astype(np.float32)) == tensor
            shortest = np.where(fits, rounded, shortest)
        return shortest
