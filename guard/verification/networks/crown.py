"""CROWN (Zhang et al., arXiv 1811.00866): a line below and above each ReLU, followed backward."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Self

import numpy as np

from guard.tensors import Array
from guard.verification.networks.forms import Forms, total
from guard.verification.networks.intervals import Interval
from guard.verification.networks.layers import Affine, Relu, Shift
from guard.verification.networks.network import Network
from guard.verification.networks.region import Region
from guard.verification.slices import Work, finish

_FORMS_A_PASS = 96
_VALUES_A_PASS = 1 << 20  # In the weights on one tensor.


@dataclass(frozen=True)
class Relaxation:
    """For a ReLU's exact input z, its served result lies between two lines.

    They are `below * (z - error)` and `above * z + intercept`.
    """

    low: Array  # Of the served input.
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
        """Forms of the input and constants, whose sums are at most these forms of the result.

        `below` is [size, forms], where each form has its own slopes in [0, 1].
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
    """Of a network's tensors over one region."""

    def __init__(self, network: Network, region: Region) -> None:
        self.network = network
        self.region = region
        self.relaxations: dict[int, Relaxation] = {}  # By the tensor that each ReLU gives.
        self._budget = 0
        self._intervals = [Interval.between(*region.box())]
        widest = max(network.encoding.size, *(layer.size for layer in network.layers))
        self.forms_a_pass = max(2, min(_FORMS_A_PASS, _VALUES_A_PASS // widest))

    def propagate(self, budget: int = 0) -> None:
        """By intervals, and by CROWN for each ReLU whose sign they leave open.

        CROWN skips a layer that could take more multiplications than `budget` has left.
        """
        finish(self.propagating(budget))

    def propagating(self, budget: int = 0) -> Work[None]:
        """The work of `propagate`."""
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
        """The same, by a backward pass."""
        return finish(self.backward_pass(weights))

    def backward_pass(
        self,
        weights: Array,
        slopes: dict[int, Array] | None = None,
        trail: dict[int, Forms] | None = None,
    ) -> Work[Array]:
        """The work of `by_crown`. `trail` gets its forms at each ReLU and at the input."""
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
            forms = total(waiting.pop(number))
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
