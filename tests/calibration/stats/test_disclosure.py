import numpy as np
import pytest

from calibration.stats.disclosure import are_guessable

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("rows", "guessable"),
    [
        (RNG.integers(0, 100, (256, 10)), True),
        (RNG.normal(size=(256, 3)), True),
        (RNG.random((256, 1000)) < 0.005, True),
        (np.full((256, 50), np.nan), True),
        (RNG.normal(size=(256, 12)), False),
        (RNG.integers(0, 256, (20, 3072)), False),
    ],
)
def test_narrow_and_sparse_tables_are_guessable_and_images_are_not(rows, guessable):
    assert are_guessable(np.float32(rows)) == guessable
