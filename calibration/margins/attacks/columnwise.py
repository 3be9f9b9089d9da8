"""The attack on tables with whole numbers, categories or gaps. It tries only rows that are real.

Each round sets one feature at a time to a few values, to see what that gains. It then tries the
combinations that would be best if the gains added up. For a linear model they do, so one round
finds the nearest example. For others the next round starts from the best combination, and once that
gains nothing, from elsewhere.

All rows share the random numbers, so a row's margin does not depend on the others.
"""

import math

import numpy as np
import torch
from torch import Tensor

from calibration.margins.attacks.best import Rows
from calibration.margins.attacks.examples import Examples, without_needless_changes
from calibration.margins.attacks.knapsack import Knapsack, Options
from calibration.margins.threats.columns import Columns, same
from calibration.margins.threats.norms import quotient
from calibration.models.classifier import Classifier

_LEVELS = {True: 3, False: 5}  # Values on each side of a number, by whether the norm is Linf.
_BINS = {True: 16, False: 128}
_RIVALS = 4
_FIRST_RADIUS = 0.02  # Times a row's own size.
_GROWTH = 3
_RADII = 14  # A row that none of these flips starts over, from random points.
_REACH = (1, 1.15, 1.4)  # Outside Linf, a longer example may pull back further than the best.
_LINF_REACH = 0.998
_GAIN = 0.999  # A round must cut the best length to this share to count.
_SMOOTH_PATIENCE = 3  # Times less, since there one start mostly does.
_BLENDED = (2, 3, 5)  # Where gains do not add up, the best few changes alone may do better.
_STEPS, _LAST_STEPS = 4, 9


def columnwise_attack(
    classifier: Classifier, rows: Rows, columns: Columns, starts: int, anchors: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Each row's nearest example [N, features], and whether it has one."""
    search = _Search(classifier, rows, columns)
    examples = search.examples
    if anchors is not None:
        everyone = torch.arange(len(rows))
        examples.offer(everyone, columns.allowed(rows.x[:, None], anchors))
    search.run(3 + (starts // _SMOOTH_PATIENCE if classifier.is_smooth else starts))
    found = examples.length.isfinite()
    index = found.nonzero()[:, 0]
    if len(index):
        examples.tighten(index, examples.nearest[index], _LAST_STEPS)
        examples.nearest[index] = without_needless_changes(
            classifier, rows[index], examples.nearest[index]
        )
        for _ in range(2):
            examples.pull_features(index, examples.nearest[index], 2 * _LAST_STEPS)
    return examples.nearest, found


class _Search:
    """Methods take the rows at `index`, and for each a `base` to start from and a `radius`."""

    def __init__(self, classifier: Classifier, rows: Rows, columns: Columns) -> None:
        self._rows = rows
        self._columns = columns
        self._is_linf = columns.norm.order == math.inf
        self._is_smooth = classifier.is_smooth
        self._bins = _BINS[self._is_linf]
        changes = columns.category_cost.isfinite() | columns.missing_cost.isfinite()
        self._free = ((columns.scale > 0) | changes).nonzero()[:, 0]
        self.examples = Examples(classifier, rows, columns)

    def run(self, patience: int) -> None:
        """Until each row has gone that many rounds without a gain."""
        rows, examples = self._rows, self.examples
        base = rows.x.clone()
        idle = torch.zeros(len(rows), dtype=torch.int64)
        restarts = torch.zeros_like(idle)
        own_size = quotient(rows.x.nan_to_num().abs(), self._columns.scale)[:, self._free].mean(1)
        first = _FIRST_RADIUS * own_size.where(own_size > 0, 1)
        for number in range(_RADII + 4 * patience):
            found = examples.length.isfinite()
            index = (idle < torch.where(found, patience, 2 * _RADII)).nonzero()[:, 0]
            if not len(index):
                return
            rng = np.random.default_rng([2, number])
            before = examples.length[index]
            reach = _LINF_REACH if self._is_linf else _REACH[0 if self._is_smooth else number % 3]
            growing = first[index] * _GROWTH ** (number % _RADII)
            radius = torch.where(found[index], before * reach, growing)
            base[index], stalled = self._round(index, base[index], radius, rng)
            gained = examples.length[index] < _GAIN * before
            idle[index] = (idle[index] + 1) * ~gained
            restarts[index] = (restarts[index] + stalled) * ~gained
            again = index[stalled | gained]
            base[again] = self._start(again, restarts[again], radius[stalled | gained], rng)

    def _start(
        self, index: Tensor, kind: Tensor, radius: Tensor, rng: np.random.Generator
    ) -> Tensor:
        """In turn the best example, the row, a random corner, and a mix of those."""
        columns, x, best = self._columns, self._rows.x[index], self.examples.nearest[index]
        features = x.shape[1]
        radius = torch.minimum(radius, self.examples.length[index] * _LINF_REACH)[:, None]
        signs = torch.tensor(rng.choice([-1.0, 1.0], features), dtype=torch.float32)
        corner = columns.shifted(x, signs * radius, torch.arange(features))
        for feature in columns.listed.nonzero()[:, 0].tolist():
            if len(categories := columns.categories(feature)):
                corner[:, feature] = categories[int(rng.integers(len(categories)))]
        half = torch.from_numpy(rng.random(features) < 0.5)
        if not self._is_linf:
            corner = corner.where(torch.from_numpy(rng.random(features) < 2 / len(self._free)), x)
        choices = torch.stack([best, x, corner, best.where(half, corner), best.where(half, x)])
        turn = torch.where(kind < 2, kind, 2 + (kind - 2) % 3)
        return columns.within(x, choices[turn, torch.arange(len(index))], radius)

    def _round(
        self, index: Tensor, base: Tensor, radius: Tensor, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """The next base, and whether that is no better than this one."""
        columns, examples, x = self._columns, self.examples, self._rows.x[index]
        radius = radius[:, None]
        tried = self._values(x, base, radius, rng)
        widths = [values.shape[1] for values in tried]
        feature = self._free.repeat_interleave(torch.tensor(widths))
        values = torch.cat(tried, 1)
        shares = columns.costs(x[:, feature], values, feature) / radius

        gaps = examples.gaps(index, base)
        gains = self._gains(index, base, gaps, feature, values, shares)
        rivals = self._rivals(gaps, gains, widths)
        plans = []
        for rival in rivals.T:
            own = gains[torch.arange(len(index)), :, rival]
            parts = (each.split(widths, 1) for each in (values, shares, own))
            options = list(map(Options, *parts))
            plans.append(self._plans(x, base, radius, options, gaps.gather(1, rival[:, None])))
        points = torch.cat(plans, 1)

        leads, lengths = examples.offer(index, points)
        least, which = lengths.where(leads <= 0, math.inf).min(1)
        flipped = least.isfinite()
        if flipped.any():
            examples.tighten(index[flipped], points[flipped, which[flipped]], _STEPS)
        lowest, which = leads.where(lengths <= 1.02 * radius, math.inf).min(1)
        at_base = gaps.amin(1).where(columns.length(x, base) <= 1.02 * radius[:, 0], math.inf)
        return points[torch.arange(len(index)), which], flipped | (lowest >= at_base)

    def _values(
        self, x: Tensor, base: Tensor, radius: Tensor, rng: np.random.Generator
    ) -> list[Tensor]:
        """[N, values] for each free feature: the base's, the row's own, and those to try."""
        columns, free = self._columns, self._free
        levels = _LEVELS[self._is_linf]
        # The best changes lie mostly at the edge of the ball. The others are spread below it.
        inner = (np.arange(levels - 1) + rng.random((2, len(free), 1))) / (levels - 1)
        down, up = torch.tensor(np.pad(inner, ((0, 0), (0, 0), (0, 1)), constant_values=1)).float()
        steps = torch.cat([-down.flip(1), up], 1)
        numbers = columns.shifted(x[:, free, None], steps * radius[..., None], free[:, None])
        tried = []
        for place, feature in enumerate(free.tolist()):
            column, own = columns.table[feature], x[:, feature, None]
            others = numbers[:, place]
            if column.categories is not None:
                others = columns.categories(feature).expand(len(x), -1)
            elif column.span is not None:
                low, high = column.span
                anywhere = torch.tensor(low).lerp(torch.tensor(high), (steps[place] + 1) / 2)
                others = others.where(
                    ~own.isnan(), anywhere.round() if column.integer else anywhere
                )
            gap = [] if column.missing_cost is None else [torch.full_like(own, math.nan)]
            tried.append(torch.cat([base[:, feature, None], own, others, *gap], 1))
        return tried

    def _gains(
        self,
        index: Tensor,
        base: Tensor,
        gaps: Tensor,
        feature: Tensor,
        values: Tensor,
        shares: Tensor,
    ) -> Tensor:
        """[N, values, width]: how far each value lowers each gap. -inf if it is out of reach."""
        is_base = same(values, base[:, feature])
        repeats = same(values, values.roll(1, 1)) & (feature == feature.roll(1))
        # The row's own value stands second, and need not be tried again further on.
        repeats[:, 2:] |= same(values, self._rows.x[index][:, feature])[:, 2:] & (
            feature[2:] == feature[:-2]
        )
        wanted = (shares <= 1.001) & ~is_base & ~repeats
        row, place = wanted.nonzero().T
        after = self.examples.gaps_after(index, base, row, feature[place], values[row, place])
        gains = torch.full((*values.shape, gaps.shape[1]), -math.inf)
        gains[is_base] = 0
        gains[row, place] = (gaps[row] - after).nan_to_num_(0, 0, -1e30)
        return gains

    def _rivals(self, gaps: Tensor, gains: Tensor, widths: list[int]) -> Tensor:
        """[N, rivals]: those that the gains bring nearest, for the size of their gaps."""
        count = min(_RIVALS, max(1, int(gaps.isfinite().sum(1).max())))
        parts = gains.split(widths, 1)
        best = sum(part.amax(1) for part in parts)
        at_row = sum(part[:, 1].nan_to_num(0, 0, 0) for part in parts)
        outlook = (gaps - at_row) / torch.as_tensor(best - at_row).clamp(min=1e-20)
        order = outlook.argsort(dim=1, stable=True)[:, :count]
        return order.where(gaps.gather(1, order).isfinite(), order[:, :1])

    def _plans(
        self, x: Tensor, base: Tensor, radius: Tensor, options: list[Options], gap: Tensor
    ) -> Tensor:
        """[N, plans, features], around the least budget that should close the gap."""
        bins, free = self._bins, self._free
        if self._is_smooth and not self._is_linf:
            options = [
                self._refined(x, radius, f, each) for f, each in zip(free, options, strict=True)
            ]
        knapsack = Knapsack(options, self._columns.norm.order, bins)
        least = (knapsack.gain < gap).sum(1, keepdim=True)
        budgets = torch.cat(
            [least + torch.tensor([-1, 0, 1, 2]), (least + bins) // 2, least * 0 + bins], 1
        )
        choices = knapsack.choice(budgets.clamp_(0, bins))
        if not self._is_smooth:
            best = torch.stack([each.gains.amax(1) for each in options], 1)
            rank = best.argsort(dim=1, descending=True, stable=True).argsort(1)[:, None]
            few = rank < torch.tensor([1, *_BLENDED])[:, None]
            choices = torch.cat([choices, choices[:, -1:].where(few, base[:, None, free])], 1)
        plans = x[:, None].repeat(1, choices.shape[1], 1)
        plans[..., free] = choices
        return plans

    def _refined(self, x: Tensor, radius: Tensor, feature: Tensor, options: Options) -> Options:
        """With a number's gains interpolated, for every budget, on the side that gains more."""
        columns, own = self._columns, x[:, feature, None]
        if columns.listed[feature]:
            return options
        known = options.gains.isfinite() & ~options.values.isnan()
        values, order = options.values.where(known, math.inf).sort(dim=1, stable=True)
        gains = options.gains.gather(1, order)
        last = (known.sum(1, keepdim=True) - 1).clamp_(min=0)
        top = values.gather(1, gains.where(values.isfinite(), -math.inf).argmax(1, keepdim=True))
        shares = torch.linspace(0, 1, self._bins + 1)[1:] ** (1 / columns.norm.order)
        fine = columns.shifted(own, (top - own).sign() * shares * radius, feature)
        right = torch.minimum(torch.searchsorted(values, fine.nan_to_num()), last)
        left = (right - 1).clamp_(min=0)
        start = values.gather(1, left)
        weight = quotient(fine - start, values.gather(1, right) - start)
        between = gains.gather(1, left).lerp(gains.gather(1, right), weight)
        between = between.nan_to_num_(-math.inf, -math.inf, -math.inf).where(
            ~fine.isnan(), -math.inf
        )
        more = Options(fine, columns.costs(own, fine, feature) / radius, between)
        return Options(*(torch.cat(pair, 1) for pair in zip(options, more, strict=True)))
