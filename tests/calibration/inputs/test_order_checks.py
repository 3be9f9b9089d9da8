"""A tree model's thresholds show the order of a table's columns, without any labels."""

import pytest
from skl2onnx import to_onnx
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.ensemble import RandomForestClassifier

from calibration.inputs.problem import load_problem
from guard import GuardError
from support.graphs import save


@pytest.mark.parametrize(
    ("load", "pair"),
    [(load_breast_cancer, ["worst area", "worst concave points"]), (load_digits, None)],
)
def test_swapped_columns_stop_the_run_and_a_small_sample_does_not(tmp_path, load, pair):
    frame, labels = load(return_X_y=True, as_frame=True)
    forest = RandomForestClassifier(30, random_state=0).fit(frame.to_numpy(), labels)
    model = save(to_onnx(forest, frame.to_numpy("f")[:1]), tmp_path)
    assert load_problem(model, frame.sample(50, random_state=0)).accepted == ()
    if pair is not None:
        names = dict(zip(pair, pair[::-1], strict=True))
        swapped = frame[[names.get(name, name) for name in frame]]
        with pytest.raises(GuardError, match=r"thresholds .*'worst area'.*--columns"):
            load_problem(model, swapped)
        assert len(load_problem(model, swapped, columns=list(frame))) == len(frame)
