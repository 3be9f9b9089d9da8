"""The convolution of an image [channels, height, width], and its transpose."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from guard.tensors import Array
from guard.verification.networks.forms import Forms
from guard.verification.networks.layers import Weighted


@dataclass(frozen=True, eq=False)
class Convolution(Weighted):
    """Its weight is ONNX's. Each pair is for the height and the width."""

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
        """Within the smallest rectangle that holds the forms' places."""
        count = forms.weights.shape[1]
        channel, row, column = np.unravel_index(forms.places, self.result)
        top, left = int(row.min()), int(column.min())
        height, width = int(row.max()) + 1 - top, int(column.max()) + 1 - left
        patch = np.zeros((self.result[0], height, width, count))
        patch[channel, row - top, column - left] = forms.weights
        grouped = patch.reshape(self._groups, -1, height * width * count)

        reached = np.zeros((self.image[0], *self._reach(height, width), count))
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
        size = np.maximum(self._reach(*self.result[1:]), (top + height, left + width))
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

    def _reach(self, *sizes: int) -> list[int]:
        """The height and width that a result of these sizes reads."""
        axes = zip(sizes, self.strides, self.weight.shape[2:], self.dilations, strict=True)
        return [(size - 1) * stride + (taps - 1) * gap + 1 for size, stride, taps, gap in axes]

    @cached_property
    def _signed(self) -> Array:
        """[places in the kernel, groups, outputs, inputs]."""
        grouped = self.weight.reshape(self._groups, -1, *self.weight.shape[1:])
        kernels = grouped.reshape(*grouped.shape[:3], -1).transpose(3, 0, 1, 2)
        return np.ascontiguousarray(kernels, np.float64)

    def _windows(self, *sizes: int) -> Iterator[tuple[slice, ...]]:
        """What each place in the kernel reads, for a result of these sizes."""
        axes = zip(sizes, self.strides, self.weight.shape[2:], self.dilations, strict=True)
        spans = [
            [slice(n * gap, n * gap + (size - 1) * stride + 1, stride) for n in range(taps)]
            for size, stride, taps, gap in axes
        ]
        return itertools.product([slice(None)], *spans)
