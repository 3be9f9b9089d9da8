"""The layers of a network, each with the passes that bound propagation needs.

Values are float64 [size, count]: `count` flattened tensors, side by side.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from guard.tensors import Array

_ROUNDINGS_OF_A_FACTOR = 8  # A factor may itself be computed, as a batch normalisation's is.


class Forms(NamedTuple):
    """Linear forms of a tensor, which a backward pass carries from a layer to its sources.

    Only the values that the forms depend on are listed, which spares convolutions much work.
    """

    places: Array  # Indices into the flattened tensor, without repeats.
    weights: Array  # [places, forms]

    def spread(self, size: int) -> Array:
        """[size, forms]: the weights of the whole tensor."""
        weights = np.zeros((size, self.weights.shape[1]))
        weights[self.places] = self.weights
        return weights


def sum_forms(parts: Sequence[Forms]) -> Forms:
    """Add several `Forms` of one tensor, form by form."""
    if len(parts) == 1:
        return parts[0]
    places = np.flatnonzero(np.bincount(np.concatenate([part.places for part in parts])))
    weights = np.zeros((len(places), parts[0].weights.shape[1]))
    for part in parts:
        weights[places.searchsorted(part.places)] += part.weights
    return Forms(places, weights)


@dataclass(frozen=True, eq=False)
class Layer:
    sources: tuple[int, ...]  # Tensor 0 is the input, and tensor n + 1 is the result of layer n.
    size: int

    @property
    def work(self) -> int:
        """The number of multiplications or copies in one pass."""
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
        """Apply the layer's linear part, with each weight replaced by its absolute value."""
        return self.forward(*inputs)

    def backward(self, forms: Forms) -> list[Forms]:
        """Apply the transpose of the layer's linear part, for forms of each source."""
        return [forms] * len(self.sources)

    def roundings(self, *earlier: int) -> int:
        """The most roundings that a term of the result has met, given that for each source."""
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


@dataclass(frozen=True, eq=False)
class Convolution(Weighted):
    """A 2D convolution of an image [channels, height, width].

    The weight has ONNX's layout. Each pair is for the height and the width.
    """

    image: tuple[int, ...]  # The source's shape.
    result: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: tuple[int, ...]  # Before the image. After it, there is what the result needs.

    def forward(self, *inputs: Array) -> Array:
        return self._convolve(self._signed, inputs[0])

    def absolute(self, *inputs: Array) -> Array:
        return self._convolve(self._unsigned, inputs[0])

    def backward(self, forms: Forms) -> list[Forms]:
        """The transposed convolution, within the smallest rectangle that holds the forms."""
        count = forms.weights.shape[1]
        channel, row, column = np.unravel_index(forms.places, self.result)
        top, left = int(row.min()), int(column.min())
        height, width = int(row.max()) + 1 - top, int(column.max()) + 1 - left
        patch = np.zeros((self.result[0], height, width, count))
        patch[channel, row - top, column - left] = forms.weights
        grouped = patch.reshape(self._groups, -1, height * width * count)

        reached = np.zeros((self.image[0], *self._receptive_field(height, width), count))
        product = np.empty((self._groups, self.weight.shape[1], grouped.shape[2]))
        theirs = product.reshape(-1, height, width, count)
        for kernel, window in zip(self._signed, self._windows(height, width), strict=True):
            np.matmul(kernel.mT, grouped, out=product)
            reached[window] += theirs

        rows = np.arange(reached.shape[1]) + top * self.strides[0] - self.padding[0]
        columns = np.arange(reached.shape[2]) + left * self.strides[1] - self.padding[1]
        down = slice(*rows.searchsorted([0, self.image[1]]))
        across = slice(*columns.searchsorted([0, self.image[2]]))
        places = np.ravel_multi_index(
            np.ix_(np.arange(self.image[0]), rows[down], columns[across]), self.image
        )
        return [Forms(places.ravel(), reached[:, down, across].reshape(-1, count))]

    def _convolve(self, kernels: Array, values: Array) -> Array:
        count = values.shape[1]
        channels, height, width = self.image
        top, left = self.padding
        size = np.maximum(self._receptive_field(*self.result[1:]), (top + height, left + width))
        padded = np.zeros((channels, *size, count))
        padded[:, top : top + height, left : left + width] = values.reshape(*self.image, count)
        result = np.zeros((self.size, count))
        for kernel, window in zip(kernels, self._windows(*self.result[1:]), strict=True):
            seen = padded[window].reshape(self._groups, self.weight.shape[1], -1)
            result += (kernel @ seen).reshape(-1, count)
        return result

    @property
    def _groups(self) -> int:
        return int(self.image[0] // self.weight.shape[1])

    def _receptive_field(self, *sizes: int) -> list[int]:
        """The height and width that a result of these sizes reads."""
        axes = zip(sizes, self.strides, self.weight.shape[2:], self.dilations, strict=True)
        return [
            (size - 1) * stride + (taps - 1) * dilation + 1 for size, stride, taps, dilation in axes
        ]

    @cached_property
    def _signed(self) -> Array:
        """The kernel as [places in the kernel, groups, outputs, inputs]."""
        grouped = self.weight.reshape(self._groups, -1, *self.weight.shape[1:])
        kernels = grouped.reshape(*grouped.shape[:3], -1).transpose(3, 0, 1, 2)
        return np.ascontiguousarray(kernels, np.float64)

    def _windows(self, *sizes: int) -> Iterator[tuple[slice, ...]]:
        """The slices of the image that each place in the kernel reads, for such a result."""
        axes = zip(sizes, self.strides, self.weight.shape[2:], self.dilations, strict=True)
        spans = [
            [
                slice(n * dilation, n * dilation + (size - 1) * stride + 1, stride)
                for n in range(taps)
            ]
            for size, stride, taps, dilation in axes
        ]
        return itertools.product([slice(None)], *spans)
