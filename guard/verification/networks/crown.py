"""Bounds on a network's tensors: intervals, CROWN and alpha-CROWN.

Intervals (Gowal et al., arXiv 1810.12715) are the cheapest. CROWN (Zhang et al., arXiv 1811.00866)
puts a line below and above each ReLU, and follows those lines backward. Alpha-CROWN (Xu et al.,
arXiv 2011.13824) tunes the slopes of the lower lines for each form.

All three allow for the served model's rounding. Between two ReLUs a value is a sum of products. In
whatever order float32 works it out, and whatever constants it folds, it errs by at most `n u / (1 -
n u)` times the sum of their absolute values, where n counts the roundings that one term meets and u
is 2^-24 (Higham, Accuracy and Stability of Numerical Algorithms, section 3.1).
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Self

import numpy as np

from guard.tensors import Array
from guard.verification.networks.layers import Affine, Forms, Relu, Shift, sum_forms
from guard.verification.networks.network import Network
from guard.verification.networks.region import Region
from guard.verification.slices import Work, finish

_UNIT_ROUNDOFF = 2.0**-24
_SPARE_ROUNDINGS = 4  # For the decision rule, and for our own arithmetic, which is float64.
_UNDERFLOW = 2.0**-100  # So large that its share of error covers a term flushed to zero.
_OVERFLOW = 2.0**126
_FORMS_A_PASS = 96
_VALUES_A_PASS = 1 << 20  # The most weights that the forms of one tensor hold.
ALPHA_STEPS = 12
_FIRST_STEP = 0.4
_DECAY = 0.8


@dataclass(frozen=True)
class Interval:
    """Bounds on one tensor, as exact arithmetic would compute it from the ReLUs before it."""

    centre: Array
    radius: Array
    magnitude: Array  # The most that the absolute values of its terms add up to.

    @classmethod
    def between(cls, low: Array, high: Array) -> Self:
        return cls((low + high) / 2, (high - low) / 2, np.maximum(-low, high) + _UNDERFLOW)

    @classmethod
    def after(cls, layer: Affine, sources: list["Interval"]) -> Self:
        centre = layer.forward(*(each.centre[:, None] for each in sources))[:, 0]
        sizes = [np.stack([each.radius, each.magnitude], axis=1) for each in sources]
        radius, magnitude = layer.absolute(*sizes).T
        if isinstance(layer, Shift):
            magnitude = magnitude + np.abs(layer.offset)
        return cls(centre, radius, magnitude + _UNDERFLOW)

    @property
    def overflows(self) -> bool:
        return not self.magnitude.max() < _OVERFLOW

    def error(self, roundings: int) -> Array:
        """The most by which the served model's value differs from the exact one."""
        share = (roundings + _SPARE_ROUNDINGS) * _UNIT_ROUNDOFF
        return self.magnitude * (share / (1 - share) if share < 1 else np.inf)


@dataclass(frozen=True)
class Relaxation:
    """For a ReLU's exact input z, its served result lies between two lines.

    They are `below * (z - error)` and `above * z + intercept`.
    """

    low: Array  # The bounds on the ReLU's input as it is served.
    high: Array
    error: Array
    below: Array
    above: Array
    intercept: Array

    @classmethod
    def of(cls, low: Array, high: Array, error: Array) -> Self:
        rise, fall = np.maximum(high, 0), np.maximum(-low, 0)
        above = rise / np.maximum(rise + fall, 1e-300)
        below = (rise > fall).astype(np.float64)  # Whichever leaves the smaller area.
        return cls(low, high, error, below, above, above * (fall + error))

    @property
    def unstable(self) -> Array:
        unstable: Array = (self.low < 0) & (self.high > 0)
        return unstable

    def backward(self, forms: Forms, below: Array | None = None) -> tuple[Forms, Array]:
        """Carry `forms` of the ReLU's result back to its input, as a lower bound.

        Returns forms of the input and constants, whose sums are at most `forms`. `below` [size,
        forms] gives each form its own lower slopes in [0, 1].
        """
        live = self.high[forms.places] > 0
        places, weights = forms.places[live], forms.weights[live]
        below = self.below[places, None] if below is None else below[places]
        falling = np.minimum(weights, 0)
        weights -= falling
        weights *= below
        constant = self.intercept[places] @ falling - self.error[places] @ weights
        falling *= self.above[places, None]
        weights += falling
        return Forms(places, weights), constant


class Bounds:
    """Bounds on a network's tensors over one region of its input."""

    def __init__(self, network: Network, region: Region) -> None:
        self.network = network
        self.region = region
        self.relaxations: dict[int, Relaxation] = {}  # By the tensor that each ReLU gives.
        self._budget = 0
        self._intervals = [Interval.between(*region.box())]
        widest = max(network.encoding.size, *(layer.size for layer in network.layers))
        self.forms_a_pass = max(2, min(_FORMS_A_PASS, _VALUES_A_PASS // widest))

    def propagate(self, budget: int = 0) -> None:
        """Bound every layer by intervals, and then by CROWN where a ReLU's sign stays open.

        CROWN skips a layer that could take more multiplications than `budget` has left.
        """
        finish(self.propagating(budget))

    def propagating(self, budget: int = 0) -> Work[None]:
        """`propagate` as pausable work."""
        self._budget = budget
        intervals = self._intervals
        del intervals[1:]
        for number, layer in enumerate(self.network.layers, start=1):
            if isinstance(layer, Affine):
                intervals.append(Interval.after(layer, [intervals[n] for n in layer.sources]))
            elif isinstance(layer, Relu):
                relaxation = self.relaxations[number] = yield from self._relax(layer)
                intervals.append(Interval.between(relaxation.low.clip(0), relaxation.high.clip(0)))
            yield

    @property
    def overflows(self) -> bool:
        return any(interval.overflows for interval in self._intervals)

    def by_intervals(self, weights: Array) -> Array:
        """Lower bounds on forms of the served logits, for weights [classes, forms]."""
        logits = self._intervals[-1]
        exact: Array = logits.centre @ weights - logits.radius @ np.abs(weights)
        return exact - self._rounding(weights)

    def by_crown(self, weights: Array) -> Array:
        """Lower bounds by CROWN on forms of the served logits, for weights [classes, forms]."""
        return finish(self.backward_pass(weights))

    def backward_pass(
        self,
        weights: Array,
        slopes: dict[int, Array] | None = None,
        trail: dict[int, Forms] | None = None,
    ) -> Work[Array]:
        """`by_crown` as pausable work. `trail` gets the forms at each ReLU and at the input."""
        forms = Forms(np.arange(len(weights)), weights)
        exact = yield from self._lowest(len(self.network.layers), forms, True, slopes, trail)
        return exact - self._rounding(weights)

    def _rounding(self, weights: Array) -> Array:
        error: Array = self._intervals[-1].error(self.network.roundings[-1]) @ np.abs(weights)
        return error

    def _relax(self, layer: Relu) -> Work[Relaxation]:
        (source,) = layer.sources
        interval = self._intervals[source]
        error = interval.error(self.network.roundings[source])
        low = interval.centre - interval.radius - error
        high = interval.centre + interval.radius + error
        unstable = np.flatnonzero((low < 0) & (high > 0))
        work = 2 * len(unstable) * self.network.work[source]
        is_exact = self.region.is_box and self.network.depth[source] <= 1
        if 0 < work <= self._budget and not is_exact:
            self._budget -= work
            # Neighbours go together, so that their forms stay within a small part of the image.
            unstable = unstable[(unstable % (layer.size // layer.channels)).argsort(kind="stable")]
            step = self.forms_a_pass // 2
            for start in range(0, len(unstable), step):
                places = unstable[start : start + step]
                each = np.eye(len(places))
                lowest = yield from self._lowest(source, Forms(places, np.hstack([each, -each])))
                least, negated_most = lowest.reshape(2, -1) - error[places]
                low[places] = np.maximum(low[places], least)
                high[places] = np.minimum(high[places], -negated_most)
        return Relaxation.of(low, high, error)

    def _lowest(
        self,
        tensor: int,
        forms: Forms,
        tight: bool = False,
        slopes: dict[int, Array] | None = None,
        trail: dict[int, Forms] | None = None,
    ) -> Work[Array]:
        """Lower bounds on forms of a tensor's exact value."""
        constant = np.zeros(forms.weights.shape[1])
        waiting = defaultdict(list, {tensor: [forms]})
        while waiting:
            yield
            number = max(waiting)
            forms = sum_forms(waiting.pop(number))
            if trail is not None and (number == 0 or number in self.relaxations):
                trail[number] = forms
            if number == 0:
                return constant + self.region.lowest(forms, tight)
            layer = self.network.layers[number - 1]
            if isinstance(layer, Affine):
                parts = layer.backward(forms)
                if isinstance(layer, Shift):
                    constant += layer.offset[forms.places] @ forms.weights
            else:
                part, more = self.relaxations[number].backward(forms, (slopes or {}).get(number))
                parts = [part]
                constant += more
            for source, part in zip(layer.sources, parts, strict=True):
                if len(part.places):
                    waiting[source].append(part)
        return constant


def alpha_crown(bounds: Bounds, weights: Array, level: float) -> Work[bool]:
    """Whether tuning the ReLUs' lower slopes lifts one form's bound above `level`.

    The tuning is signed gradient ascent. Any slope in [0, 1] gives a valid bound, so it has no
    bearing on soundness.
    """
    slopes = {number: each.below[:, None] for number, each in bounds.relaxations.items()}
    for step in range(ALPHA_STEPS):
        trail: dict[int, Forms] = {}
        if (yield from bounds.backward_pass(weights[:, None], slopes, trail))[0] > level:
            return True
        if 0 not in trail or not slopes:
            break
        for number, rise in _gradients(bounds, slopes, trail).items():
            moved = slopes[number] + _FIRST_STEP * _DECAY**step * np.sign(rise)
            slopes[number] = moved.clip(0, 1)
    return False


def _gradients(
    bounds: Bounds, slopes: dict[int, Array], trail: dict[int, Forms]
) -> dict[int, Array]:
    """The gradient of the bound by each ReLU's lower slopes, up to positive factors.

    It is the ReLU's input at the point where the relaxed network's form is lowest.
    """
    tensors = [bounds.region.corner(trail[0])]
    gradients = {}
    for number, layer in enumerate(bounds.network.layers, start=1):
        sources = [tensors[n] for n in layer.sources]
        if isinstance(layer, Affine):
            tensors.append(layer.forward(*sources))
            continue
        lines, (value,) = bounds.relaxations[number], sources
        is_below = trail[number].spread(layer.size) > 0 if number in trail else value > np.inf
        above = lines.above[:, None] * value + lines.intercept[:, None]
        tensors.append(np.where(is_below, slopes[number] * value, above))
        gradients[number] = value * (is_below & lines.unstable[:, None])
    return gradients
