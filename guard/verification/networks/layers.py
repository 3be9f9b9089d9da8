"""What a network is made of. Values are float64 [size, count]: flat tensors, side by side."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from guard.tensors import Array
from guard.verification.networks.forms import Forms

_ROUNDINGS_OF_A_FACTOR = 8  # It may be worked out first, as a batch normalisation's is.


@dataclass(frozen=True, eq=False)
class Layer:
    sources: tuple[int, ...]  # Tensor 0 is the input, and tensor n + 1 is the result of layer n.
    size: int

    @property
    def work(self) -> int:
        """Multiplications or copies in one pass."""
        return self.size

    def forward(self, *inputs: Array) -> Array:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Relu(Layer):
    channels: int  # Values at the same place in each channel depend on the same inputs.

    def forward(self, *inputs: Array) -> Array:
        result: Array = np.maximum(inputs[0], 0)
        return result


@dataclass(frozen=True, eq=False)
class Affine(Layer):
    def absolute(self, *inputs: Array) -> Array:
        """The linear part, with each weight's absolute value."""
        return self.forward(*inputs)

    def backward(self, forms: Forms) -> list[Forms]:
        """The linear part's transpose: forms of each source."""
        return [forms] * len(self.sources)

    def roundings(self, *earlier: int) -> int:
        """The most that a term of a result has met, from the most for each source."""
        return sum(earlier) + 1


@dataclass(frozen=True, eq=False)
class Sum(Affine):
    def forward(self, *inputs: Array) -> Array:
        result: Array = np.add(*inputs)
        return result


@dataclass(frozen=True, eq=False)
class Shift(Affine):
    offset: Array

    def forward(self, *inputs: Array) -> Array:
        result: Array = inputs[0] + self.offset[:, None]
        return result

    def absolute(self, *inputs: Array) -> Array:
        return inputs[0]


@dataclass(frozen=True, eq=False)
class Scale(Affine):
    factor: Array

    def forward(self, *inputs: Array) -> Array:
        result: Array = inputs[0] * self.factor[:, None]
        return result

    def absolute(self, *inputs: Array) -> Array:
        result: Array = inputs[0] * np.abs(self.factor)[:, None]
        return result

    def backward(self, forms: Forms) -> list[Forms]:
        return [Forms(forms.places, forms.weights * self.factor[forms.places, None])]

    def roundings(self, *earlier: int) -> int:
        return earlier[0] + _ROUNDINGS_OF_A_FACTOR


@dataclass(frozen=True, eq=False)
class Take(Affine):
    """Any rearrangement: value n is the one at `place[n]` in the source `part[n]`, or 0 for -1."""

    part: Array
    place: Array

    def forward(self, *inputs: Array) -> Array:
        result = np.zeros((self.size, inputs[0].shape[1]))
        for number, values in enumerate(inputs):
            theirs = self.part == number
            result[theirs] = values[self.place[theirs]]
        return result

    def backward(self, forms: Forms) -> list[Forms]:
        parts = []
        for number in range(len(self.sources)):
            theirs = self.part[forms.places] == number
            places = self.place[forms.places[theirs]]
            weights = forms.weights[theirs]
            if self._repeats:
                places, copies = np.unique(places, return_inverse=True)
                weights = np.zeros((len(places), weights.shape[1]))
                np.add.at(weights, copies, forms.weights[theirs])
            parts.append(Forms(places, weights))
        return parts

    def roundings(self, *earlier: int) -> int:
        return max(earlier)

    @cached_property
    def _repeats(self) -> bool:
        taken = (self.place * len(self.sources) + self.part)[self.part >= 0]
        return len(np.unique(taken)) < len(taken)


@dataclass(frozen=True, eq=False)
class Weighted(Affine):
    weight: Array  # Its first axis counts outputs, or their channels.

    def roundings(self, *earlier: int) -> int:
        terms = np.count_nonzero(self.weight.reshape(len(self.weight), -1), axis=1)
        return earlier[0] + int(terms.max()) + 1

    @property
    def work(self) -> int:
        return self.size * (self.weight.size // len(self.weight))

    @cached_property
    def _signed(self) -> Array:
        return np.ascontiguousarray(self.weight, np.float64)

    @cached_property
    def _unsigned(self) -> Array:
        return np.abs(self._signed)


@dataclass(frozen=True, eq=False)
class Dense(Weighted):
    def forward(self, *inputs: Array) -> Array:
        result: Array = self._signed @ inputs[0]
        return result

    def absolute(self, *inputs: Array) -> Array:
        result: Array = self._unsigned @ inputs[0]
        return result

    def backward(self, forms: Forms) -> list[Forms]:
        weights = self._signed[forms.places].T @ forms.weights
        return [Forms(np.arange(len(weights)), weights)]
