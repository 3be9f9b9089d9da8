"""A capture is read whatever made its rows uncovered."""

from datetime import date

import numpy as np
import pytest

from calibration.data.captures import read_capture, why_left_out
from calibration.data.reading import Reading
from guard.bundle.columns import Column
from guard.bundle.preprocessing import Preprocessing
from guard.bundle.relations import Relations
from guard.capture import layout
from guard.detection.coverage import Reason
from guard.tensors import TensorSpec

TABLE = Preprocessing(
    (3,),
    (0,),
    (1,),
    0,
    None,
    columns=("delay", "trips", "each"),
    table=(Column(integer=True, inferred_integer=True), Column(), Column()),
    relations=Relations(derived=(("each", "delay / trips"),)),
)


def test_every_reason_has_words_of_its_own():
    assert len(set(map(why_left_out, Reason))) == len(Reason)


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ([2.5, 1, 2.5], "uncovered, as fraction"),
        ([2, 1, 7], "uncovered, as broken_relation"),
        ([2, 0, 0], "uncovered, as undefined_formula"),
        ([np.nan, 1, 2], "missing a value"),
    ],
)
def test_an_uncovered_row_is_left_out_and_counted(tmp_path, caplog, row, words):
    header = layout.Header("m", TensorSpec("x", "FP32", (3,)), TABLE, False)
    day = tmp_path / header.folder_name(date(2030, 1, 1))
    day.mkdir()
    (day / layout.HEADER).write_bytes(header.encode())
    for key, values in enumerate(([4, 2, 2], row)):
        np.save(day / layout.file_name(key, layout.ROW), np.float32(values))
    assert read_capture(tmp_path, Reading(), None).left_out.uncovered == 1
    assert f"1 row that is {words}." in caplog.text
