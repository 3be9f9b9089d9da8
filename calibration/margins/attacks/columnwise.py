"""The attack on tables with whole numbers, categories or missing values, by valid rows alone.

Each round sets one feature at a time to a few values, to see what that gains. It then tries the
combinations that would be best if the gains added up. For a linear model they do, so one round
finds the nearest example. For others the next round starts from the best combination, and once that
gains nothing, from elsewhere.

All rows share the random numbers, so a row's margin does not depend on the others.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from calibration.margins.attacks.best import Rows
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
# Of the best length. Outside Linf, a longer example may shrink further than the best one did.
_RADIUS_FACTORS = (1, 1.15, 1.4)
_LINF_RADIUS_FACTOR = 0.998
_GAIN = 0.999  # A round must cut the best length to this share to count.
_SMOOTH_PATIENCE = 3  # A smooth model gets this many times fewer starts, as one mostly does.
_BLENDED = (2, 3, 5)  # Where gains do not add up, the best few changes alone may do better.
_STEPS, _LAST_STEPS = 4, 9
_VALUES_PER_CALL = 1 << 22
_JUST_BELOW = (1 - 1e-6, 1 - 1e-4, 1 - 1e-2)
_SECTIONS = 4  # A search for a boundary cuts its interval into this many at a time.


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
            examples.shrink_features(index, examples.nearest[index], 2 * _LAST_STEPS)
    return examples.nearest, found


class _Search:
    """The rounds of the attack on one batch.

    Methods take the rows at `index`, and for each a `base` point to start from and a `radius`.
    """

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
        """Search until each row has gone `patience` rounds without a gain."""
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
            factor = (
                _LINF_RADIUS_FACTOR
                if self._is_linf
                else _RADIUS_FACTORS[0 if self._is_smooth else number % 3]
            )
            growing = first[index] * _GROWTH ** (number % _RADII)
            radius = torch.where(found[index], before * factor, growing)
            base[index], stalled = self._round(index, base[index], radius, rng)
            gained = examples.length[index] < _GAIN * before
            idle[index] = (idle[index] + 1) * ~gained
            restarts[index] = (restarts[index] + stalled) * ~gained
            again = index[stalled | gained]
            base[again] = self._start(again, restarts[again], radius[stalled | gained], rng)

    def _start(
        self, index: Tensor, kind: Tensor, radius: Tensor, rng: np.random.Generator
    ) -> Tensor:
        """Restart points, by `kind`: the best example, the row, a random corner, or a mix."""
        columns, x, best = self._columns, self._rows.x[index], self.examples.nearest[index]
        features = x.shape[1]
        radius = torch.minimum(radius, self.examples.length[index] * _LINF_RADIUS_FACTOR)[:, None]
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
        """Run one round. Returns each row's next base, and whether it should restart instead."""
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
            missing = [] if column.missing_cost is None else [torch.full_like(own, math.nan)]
            tried.append(torch.cat([base[:, feature, None], own, others, *missing], 1))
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
        """The rivals [N, rivals] that the gains bring nearest, for the size of their gaps."""
        count = min(_RIVALS, max(1, int(gaps.isfinite().sum(1).max())))
        parts = gains.split(widths, 1)
        best = sum(part.amax(1) for part in parts)
        at_row = sum(part[:, 1].nan_to_num(0, 0, 0) for part in parts)
        expected = (gaps - at_row) / torch.as_tensor(best - at_row).clamp(min=1e-20)
        order = expected.argsort(dim=1, stable=True)[:, :count]
        return order.where(gaps.gather(1, order).isfinite(), order[:, :1])

    def _plans(
        self, x: Tensor, base: Tensor, radius: Tensor, options: list[Options], gap: Tensor
    ) -> Tensor:
        """Points [N, plans, features] to try, around the least budget that should close `gap`."""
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
        """Add an option for each budget, with interpolated gains, on a number's better side."""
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


class Examples:
    """Each row's nearest example so far. Methods take the rows at `index`, and changed copies."""

    def __init__(self, classifier: Classifier, rows: Rows, columns: Columns) -> None:
        self._classifier = classifier
        self._rows = rows
        self._columns = columns
        self._rivals = rows.criterion.targets.shape[1]
        self.nearest = rows.x.clone()
        self.length = torch.full((len(rows),), math.inf)

    def gaps(self, index: Tensor, points: Tensor) -> Tensor:
        """The gaps [points, rivals], with the clearance. `index` gives each point's row."""
        scores = torch.from_numpy(self._classifier.served_logits(points.numpy()))
        gaps = self._rows.criterion[index].gaps(scores).nan_to_num_(math.inf, math.inf)
        return gaps + self._rows.clearance[index, None]

    def gaps_after(
        self, index: Tensor, base: Tensor, row: Tensor, feature: Tensor, value: Tensor
    ) -> Tensor:
        """The gaps of each of the `base` points at `row`, with that one feature set."""
        gaps = [torch.empty(0, self._rivals)]
        size = max(1, _VALUES_PER_CALL // base.shape[1])
        for start in range(0, len(row), size):
            part = slice(start, start + size)
            points = base[row[part]].scatter_(1, feature[part, None], value[part, None])
            gaps.append(self.gaps(index[row[part]], points))
        return torch.cat(gaps)

    def offer(self, index: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        """Try points [rows, trials, features], keep the best, and return leads and lengths."""
        size = max(1, _VALUES_PER_CALL // points[0].numel())
        parts = zip(index.split(size), points.split(size), strict=True)
        gaps = [self.gaps(i.repeat_interleave(p.shape[1]), p.flatten(0, 1)) for i, p in parts]
        leads = torch.cat(gaps).amin(1).reshape(len(index), -1)
        lengths = self._columns.length(self._rows.x[index, None], points)
        least, which = lengths.where(leads <= 0, math.inf).min(1)
        better = (least <= self.length[index]) & least.isfinite()
        self.nearest[index[better]] = points[better, which[better]]
        self.length[index[better]] = least[better]
        return leads, lengths

    def tighten(self, index: Tensor, points: Tensor, steps: int) -> None:
        """Offer examples nearer than `points`. Each step makes them about four times as exact."""
        columns = self._columns
        x, y = self._rows.x[index, None], points[:, None]
        if columns.norm.order == math.inf:
            length = columns.length(x, y)[..., None]
            self._section(index, lambda share: columns.within(x, y, share * length), steps)
            self._cap_continuous_changes(index)
            return
        numbers = ~columns.listed & ~(x - y).isnan()
        points = self._section(
            index, lambda share: columns.toward(x, y, share.where(numbers, 1)), steps
        )
        self.shrink_features(index, points, 2 * steps)

    def shrink_features(self, index: Tensor, points: Tensor, bisections: int) -> None:
        """Find how far each feature can go back alone, then take back as many together as can."""
        columns, x = self._columns, self._rows.x[index]
        low = torch.zeros_like(x)
        high = torch.ones_like(x)
        for count in range(bisections + 1):
            middle = (low + high) / 2 if count else low
            values = columns.toward(x, points, middle)
            flips = same(values, columns.toward(x, points, high))
            row, feature = (
                (~flips & ~(same(values, columns.toward(x, points, low)) & (count > 0))).nonzero().T
            )
            gaps = self.gaps_after(index, points, row, feature, values[row, feature])
            flips[row, feature] = gaps.amin(1) <= 0
            low, high = low.where(flips, middle), middle.where(flips, high)
        shrunk = columns.toward(x, points, high)
        saved = columns.costs(x, points) - columns.costs(x, shrunk)
        count = max(1, int((saved > 0).sum(1).max()))
        # Those that can go back wholly come first: to be rid of them lets the others' size show.
        order = high.where(saved > 0, 2).argsort(dim=1, stable=True)
        rank = order.argsort(1)[:, None]
        place = torch.arange(count)[:, None]
        trials = torch.where(
            torch.cat([rank <= place, rank == place], 1), shrunk[:, None], points[:, None]
        )
        self.offer(index, trials)

    def _cap_continuous_changes(self, index: Tensor) -> None:
        """Cut the continuous changes to below the largest of the others.

        A cost or a whole step often equals eps, so a margin a rounding above it would not count.
        """
        columns = self._columns
        x, y = self._rows.x[index, None], self.nearest[index, None]
        is_discrete = columns.listed | columns.integer | (x - y).isnan()
        largest = (columns.costs(x, y) * is_discrete).amax(2, keepdim=True)
        cut = columns.within(x, y, largest * torch.tensor(_JUST_BELOW)[:, None])
        self.offer(index, y.where(is_discrete, cut))

    def _section(self, index: Tensor, points_at: Callable[[Tensor], Tensor], steps: int) -> Tensor:
        """Points [rows, features] at about the least share, from 0 to 1, that flips each row."""
        low = torch.zeros(len(index), 1)
        high = torch.ones(len(index), 1)
        for _ in range(steps):
            shares = low + (high - low) * torch.arange(_SECTIONS + 1) / _SECTIONS
            shares[:, -1:] = high
            flips = self.offer(index, points_at(shares[:, 1:-1, None]))[0] <= 0
            first = (
                torch.nn.functional.pad(flips, (0, 1), value=True).byte().argmax(1, keepdim=True)
            )
            low, high = shares.gather(1, first), shares.gather(1, first + 1)
        return points_at(high[..., None])[:, 0]


def without_needless_changes(classifier: Classifier, rows: Rows, examples: Tensor) -> Tensor:
    """Undo each change that an example does not need, as a search in Linf makes many for free."""
    examples = examples.clone()
    for _ in range(2):
        for feature in range(examples.shape[1]):
            index = (~same(examples[:, feature], rows.x[:, feature])).nonzero()[:, 0]
            if len(index):
                trials = examples[index]
                trials[:, feature] = rows.x[index, feature]
                scores = torch.from_numpy(classifier.served_logits(trials.numpy()))
                flips = rows.criterion[index].lead(scores) <= -rows.clearance[index]
                examples[index[flips]] = trials[flips]
    return examples
