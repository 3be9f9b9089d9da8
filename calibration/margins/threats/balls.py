"""Random points near a row."""

import zlib

import numpy as np

from guard.tensors import Array


def row_generator(row: Array, *keys: int) -> np.random.Generator:
    """A generator seeded by the row, so that its place in the data cannot change its result."""
    return np.random.Generator(np.random.SFC64([*keys, zlib.crc32(row.tobytes())]))


def sample_ball(rng: np.random.Generator, order: float, count: int, features: int) -> Array:
    """Uniform points of the unit ball, [count, features]. Two calls give what one would."""
    if order == 2:
        # A uniform point of the sphere in two more dimensions, less those two, is uniform inside.
        points = rng.standard_normal((count, features + 2), dtype=np.float32)
        points /= np.sqrt(np.einsum("ij,ij->i", points, points))[:, None]
        return points[:, :features]
    # 24 random bits, as the middles of equal parts of (-1, 1).
    points = rng.random((count, features + (order == 1)), dtype=np.float32)
    points -= np.float32(0.5 - 2**-25)
    points *= 2
    if order == 1:
        # As for L2, with Laplace coordinates and one more dimension.
        sizes = np.log(np.abs(points))
        sizes /= sizes.sum(axis=1, keepdims=True)
        return np.copysign(sizes, points)[:, :features]
    return points
