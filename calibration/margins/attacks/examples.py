"""Adversarial examples on a table: trying rows, keeping the nearest, and pulling them back."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from calibration.margins.attacks.best import Rows
from calibration.margins.threats.columns import Columns, same
from calibration.models.classifier import Classifier

_VALUES_PER_CALL = 1 << 22
_JUST_BELOW = (1 - 1e-6, 1 - 1e-4, 1 - 1e-2)
_SECTIONS = 4  # A search for a boundary cuts its interval into this many at a time.


class Examples:
    """Each row's nearest example so far. Methods take the rows at `index`, and changed copies."""

    def __init__(self, classifier: Classifier, rows: Rows, columns: Columns) -> None:
        self._classifier = classifier
        self._rows = rows
        self._columns = columns
        self._rivals = rows.goal.targets.shape[1]
        self.nearest = rows.x.clone()
        self.length = torch.full((len(rows),), math.inf)

    def gaps(self, index: Tensor, points: Tensor) -> Tensor:
        """[points, rivals], with the clearance. Each point belongs to the row at its `index`."""
        scores = torch.from_numpy(self._classifier.served_logits(points.numpy()))
        gaps = self._rows.goal[index].gaps(scores).nan_to_num_(math.inf, math.inf)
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
        """The leads and the lengths [rows, trials] of points [rows, trials, features]."""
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
        """Offer nearer examples than these. Each step makes them about four times as exact."""
        columns = self._columns
        x, y = self._rows.x[index, None], points[:, None]
        if columns.norm.order == math.inf:
            length = columns.length(x, y)[..., None]
            self._section(index, lambda share: columns.within(x, y, share * length), steps)
            self._settle(index)
            return
        numbers = ~columns.listed & ~(x - y).isnan()
        points = self._section(
            index, lambda share: columns.toward(x, y, share.where(numbers, 1)), steps
        )
        self.pull_features(index, points, 2 * steps)

    def pull_features(self, index: Tensor, points: Tensor, bisections: int) -> None:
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
        pulled = columns.toward(x, points, high)
        saved = columns.costs(x, points) - columns.costs(x, pulled)
        count = max(1, int((saved > 0).sum(1).max()))
        # Those that can go back wholly come first: to be rid of them lets the others' size show.
        order = high.where(saved > 0, 2).argsort(dim=1, stable=True)
        rank = order.argsort(1)[:, None]
        place = torch.arange(count)[:, None]
        trials = torch.where(
            torch.cat([rank <= place, rank == place], 1), pulled[:, None], points[:, None]
        )
        self.offer(index, trials)

    def _settle(self, index: Tensor) -> None:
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
        """[rows, features]: about the least share, from 0 to 1, at which each row still flips."""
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
    """Examples of which every change is needed. A search in Linf moves other features for free."""
    examples = examples.clone()
    for _ in range(2):
        for feature in range(examples.shape[1]):
            index = (~same(examples[:, feature], rows.x[:, feature])).nonzero()[:, 0]
            if len(index):
                trials = examples[index]
                trials[:, feature] = rows.x[index, feature]
                scores = torch.from_numpy(classifier.served_logits(trials.numpy()))
                flips = rows.goal[index].lead(scores) <= -rows.clearance[index]
                examples[index[flips]] = trials[flips]
    return examples
