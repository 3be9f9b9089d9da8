"""The convolution of an image [channels, height, width], and its transpose."""

from collections.abc import Iterator
from dataclasses import dataclass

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
        for kernel, window in self._taps(self._signed, height, width):
            reached[window] += (kernel.mT @ grouped).reshape(-1, height, width, count)

        rows = np.arange(reached.shape[1]) + top * self.strides[0] - self.padding[0]
        columns = np.arange(reached.shape[2]) + left * self.strides[1] - self.padding[1]
        down = slice(*rows.searchsorted([0, self.image[1]]))
        across = slice(*columns.searchsorted([0, self.image[2]]))
        places = np.ravel_multi_index(
            np.ix_(np.arange(self.image[0]), rows[down], columns[across]), self.image
        )
        return [Forms(places.ravel(), reached[:, down, across].reshape(-1, count))]

    def _convolve(self, weight: Array, values: Array) -> Array:
        count = values.shape[1]
        channels, height, width = self.image
        top, left = self.padding
        size = np.maximum(self._reach(*self.result[1:]), (top + height, left + width))
        padded = np.zeros((channels, *size, count))
        padded[:, top : top + height, left : left + width] = values.reshape(*self.image, count)
        result = np.zeros((self.size, count))
        for kernel, window in self._taps(weight, *self.result[1:]):
            seen = padded[window].reshape(self._groups, weight.shape[1], -1)
            result += (kernel @ seen).reshape(-1, count)
        return result

    @property
    def _groups(self) -> int:
        return int(self.image[0] // self.weight.shape[1])

    def _reach(self, *sizes: int) -> list[int]:
        """The height and width that a result of these sizes reads."""
        axes = zip(sizes, self.strides, self.weight.shape[2:], self.dilations, strict=True)
        return [(size - 1) * stride + (taps - 1) * gap + 1 for size, stride, taps, gap in axes]

    def _taps(self, weight: Array, *sizes: int) -> Iterator[tuple[Array, tuple[slice, ...]]]:
        """For each place in the kernel: weights [groups, outputs, inputs], and what they read."""
        grouped = weight.reshape(self._groups, -1, *weight.shape[1:])
        for tap in np.ndindex(weight.shape[2:]):
            axes = zip(tap, self.dilations, sizes, self.strides, strict=True)
            window = [
                slice(n * gap, n * gap + (size - 1) * by + 1, by) for n, gap, size, by in axes
            ]
            yield np.ascontiguousarray(grouped[..., *tap]), (slice(None), *window)
