"""Telling calibration's rows from new traffic that equals them by chance."""

import numpy as np
import pytest

from calibration.audit.overlap import CalibrationRows
from calibration.running.provenance import digest

# The number of possible inputs, and the exponent of Zipf's law for their popularity.
TRAFFIC = [(8, 0), (300, 0), (300, 1), (20_000, 1.2)]


def requests(count, inputs, exponent, seed):
    popularity = np.arange(1.0, inputs + 1) ** -exponent
    drawn = np.random.default_rng(seed).choice(inputs, count, p=popularity / popularity.sum())
    return [digest(each.tobytes()) for each in drawn]


@pytest.fixture(params=[CalibrationRows.of, CalibrationRows.blurred], ids=["whole", "blurred"])
def record(request):
    return request.param


@pytest.mark.parametrize("traffic", TRAFFIC, ids=str)
def test_new_traffic_that_repeats_calibration_rows_by_chance_is_kept(record, traffic):
    used = record(requests(500, *traffic, seed=0))
    for seed in range(1, 21):
        assert not used.among(requests(100 * seed, *traffic, seed)).any()


@pytest.mark.parametrize("copies", [1, 2])
@pytest.mark.parametrize("traffic", TRAFFIC[1:], ids=str)
def test_the_calibration_rows_of_such_traffic_are_left_out(record, traffic, copies):
    used = requests(500, *traffic, seed=0)
    assert record(used).among(used[::-1] * copies).all()


def test_the_calibration_rows_of_a_table_with_eight_inputs_are_left_out(record):
    used = requests(500, *TRAFFIC[0], seed=0)
    assert record(used).among(used[::-1]).all()


def test_what_stays_of_a_mixture_is_the_new_traffic():
    used, new = (requests(1000, *TRAFFIC[-1], seed) for seed in (0, 1))
    mixed = np.array(used + new, object)
    assert sorted(mixed[~CalibrationRows.of(used).among(list(mixed))]) == sorted(new)


def test_blurred_digests_miss_no_calibration_row_and_match_many_others():
    rows = [digest(str(number).encode()) for number in range(20_000)]
    matches = CalibrationRows.blurred(rows[:300]).among(rows)
    assert matches[:300].all()
    assert 1 / 17 < matches[300:].mean() < 1 / 8
