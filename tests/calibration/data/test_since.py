import json
from datetime import UTC, date, datetime, timedelta

import numpy as np
import pytest

from calibration.data.dataset import load_dataset
from calibration.data.reading import Reading, first_day
from guard import GuardError
from guard.bundle.folder import read_manifest
from guard.capture.recorder import Recorder, today
from guard.capture.store import Quota

NOW = datetime(2030, 3, 9, 10, tzinfo=UTC)


@pytest.mark.parametrize(
    "since",
    [
        *("7d", "7D", " 7 days", "1w", "160h", timedelta(7)),
        *("2030-03-02", "2030/3/2", "2030.03.02", "20300302", date(2030, 3, 2)),
        *("2030-03-02 23:59", "2030-03-03T01:00+02:00", datetime(2030, 3, 2, 5)),
    ],
)
def test_spellings_of_one_day(since):
    assert first_day(since, NOW) == date(2030, 3, 2)


@pytest.mark.parametrize("since", ["7", 7, "7m", "-7d", "", "02/03/2030", "2030-02-30", "9" * 99])
def test_what_is_ambiguous_is_refused(since):
    with pytest.raises(GuardError, match=r"give a span such as 7d.*such as 2030-03-09"):
        first_day(since, NOW)


@pytest.fixture
def capture(linear, tmp_path):
    """Ten rows on each of three days, filled with the day's age. The first day was a busy one."""
    recorder = Recorder("m", tmp_path, Quota(100, 1 << 30), np.random.default_rng(0))
    offer = recorder.follow(read_manifest(linear.bundle), False, today() - timedelta(9))
    for age, count in ((9, 5000), (5, 10), (3, 10)):
        recorder.flush(today() - timedelta(age))
        offer(np.full((count, 12), age, np.float32))
        recorder.flush(today() - timedelta(age))
    return tmp_path


@pytest.mark.slow
def test_only_those_days_are_read_and_no_earlier_one_thins_them(guard, linear, capture):
    ages = load_dataset(capture, reading=Reading.of({"since": "5d"})).x[:][:, 0]
    assert sorted(ages) == [3] * 10 + [5] * 10
    code, output, _ = guard("score", linear.bundle, capture, "--since=4d", "--json")
    assert (code, json.loads(output)["rows"]) == (0, 10)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["audit", "score", "calibrate"])
def test_no_rows_left_is_an_error_that_names_the_last_day(guard, linear, capture, command):
    out = ["-o", capture / "b"] if command == "calibrate" else []
    code, _, errors = guard(command, linear.bundle, capture, "--since=2d", *out)
    assert code == 2
    assert "--since leaves no rows" in errors
    assert f"its last day with rows is {today() - timedelta(3)}" in errors


def test_other_data_has_no_days():
    with pytest.raises(GuardError, match="--since is for a capture"):
        load_dataset(np.zeros((3, 2)), reading=Reading.of({"since": "7d"}))
