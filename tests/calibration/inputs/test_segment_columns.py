import pytest

from calibration.data.reading import Reading
from calibration.inputs.segments import load_with_segments
from guard.errors import GuardError


def test_a_missing_segment_gets_its_own_remedy_where_the_encoding_was_guessed(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_bytes(("größe,b\n" + "1,2\n3,4\n" * 5).encode("cp1252"))
    with pytest.raises(GuardError) as refusal:
        load_with_segments(path, None, Reading(segments=("age",)))
    assert str(refusal.value) == (
        "the data has no column 'age', only ['größe', 'b']; check --segments against its header "
        "(it was read as cp1252; --encoding names another)"
    )
