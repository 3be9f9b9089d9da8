import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calibration.stats.paired import PairedChange, paired_interval


def test_the_published_example():
    """Fagerland, Lydersen and Laake, Statistics in Medicine 33, 2014, on 21 children."""
    assert paired_interval(1, 7, 21) == pytest.approx((-0.517, -0.026), abs=5e-4)


def test_without_a_difference_it_is_wilsons_bound_on_none():
    bound = 1.959964**2 / (500 + 1.959964**2)
    assert paired_interval(0, 0, 500) == pytest.approx((-bound, bound))


@given(st.integers(0, 50), st.integers(0, 50), st.integers(0, 50))
def test_it_holds_the_estimate_and_mirrors(gained, lost, others):
    rows = max(1, gained + lost + others)
    low, high = paired_interval(gained, lost, rows)
    assert -1 <= low <= (gained - lost) / rows <= high <= 1
    assert paired_interval(lost, gained, rows) == pytest.approx((-high, -low), abs=1e-6)


@pytest.mark.parametrize(
    ("inputs", "gained", "lost", "most_copies"),
    [(1000, 0.08, 0.05, 1), (100, 0.03, 0.002, 1), (300, 0.08, 0.05, 9)],
)
def test_it_covers_the_true_change(inputs, gained, lost, most_copies):
    rng = np.random.default_rng(0)
    covered = []
    for _ in range(1000):
        first_copy = np.repeat(np.arange(inputs), rng.integers(1, most_copies + 1, inputs))
        draw = rng.random(inputs)[first_copy]
        low, high = PairedChange.of(draw > 1 - lost, draw < gained, first_copy).interval
        covered.append(low <= gained - lost <= high)
    assert 0.93 <= np.mean(covered) <= 0.99
