"""What was released keeps working. test_bundle.py and test_capture.py open the stored formats."""

import pytest

from support.outside import ROOT
from support.surface import surface

pytestmark = pytest.mark.slow

FIXTURES = ROOT / "tests/fixtures"


def test_every_released_name_flag_key_and_metric_is_still_there(tmp_path):
    listings = sorted(FIXTURES.glob("released-*.txt"))
    released = {line for listing in listings for line in listing.read_text().splitlines()}
    assert len(released) > 500
    assert sorted(released.difference(surface(tmp_path))) == []
