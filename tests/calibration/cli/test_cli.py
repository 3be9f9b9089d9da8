"""The commands on good input."""

import csv
import io
import json

import numpy as np
import pytest

from guard import Guard
from support.graphs import exact_margin, run_onnx


@pytest.fixture
def x(linear):
    return np.load(linear.data)["x"]


def test_calibrate_shows_progress_then_says_what_is_promised(guard, linear, tmp_path):
    flags = ["--eps", "15/255", "--recall", "9/10", "--limit", 300, "--bounds", "-10,10"]
    code, out, err = guard("calibrate", linear.model, linear.data, *flags, "-o", tmp_path / "a/b")
    report = json.loads((tmp_path / "a/b/report.json").read_text())
    assert code == 0
    assert "300/300 rows, 00:00 left" in err
    for text in (" ".join(out.split()), (tmp_path / "a/b/report.html").read_text()):
        assert f"{report['brittle_ratio']:.1%} of the 300 rows are brittle" in text
        assert "at most 15/255" in text
        assert f"requests bring about {report['per_thousand_requests']['flags']} flags" in text
        assert "with 95% confidence, at least 90% of brittle inputs are flagged" in text
        assert all(figure in text for figure in ("tau", "AUROC", "AUPR", "False flags", "CLEVER"))


def test_calibrate_prints_only_json_when_asked(guard, linear, tmp_path):
    flags = ["--eps", 0.1, "--scorer", "logit", "--norm", "l1", "--device", "cpu", "--json"]
    code, out, _ = guard("calibrate", linear.model, linear.data, *flags, "-o", tmp_path / "b")
    report = json.loads(out)
    assert (code, report["scorer"], report["norm"], report["accuracy"]) == (0, "logit", "l1", 1)
    assert report["guarantee"]["rows"] == 1500
    assert report == json.loads((tmp_path / "b/report.json").read_text())


def test_margins_with_examples(guard, linear, x, tmp_path):
    flags = ["--norm", "l2", "--limit", 30, "--save-examples", "--json"]
    code, out, _ = guard("margins", linear.model, linear.data, *flags, "-o", tmp_path / "m.npz")
    found = np.load(tmp_path / "m.npz")
    exact = exact_margin(linear.weight, linear.bias, x[:30], "l2")
    assert (code, json.loads(out)["rows"]) == (0, 30)
    np.testing.assert_allclose(found["margin"], exact, atol=1e-3)
    np.testing.assert_allclose(np.linalg.norm(found["example"] - x[:30], axis=1), exact, atol=1e-3)
    assert np.all(run_onnx(linear.model, found["example"], True).argmax(1) != found["prediction"])


def test_clever_to_csv(guard, linear, x, tmp_path):
    flags = ["--method", "clever", "--radius", "1/10", "--batches", 5, "--limit", 30]
    code, _, _ = guard("margins", linear.model, linear.data, *flags, "-o", tmp_path / "m.CSV")
    table = np.genfromtxt(tmp_path / "m.CSV", delimiter=",", names=True)
    exact = exact_margin(linear.weight, linear.bias, x[:30])
    assert (code, table.dtype.names) == (0, ("prediction", "margin", "capped", "fit_p_value"))
    np.testing.assert_allclose(table["margin"], np.minimum(exact, 0.1), atol=1e-5)
    np.testing.assert_array_equal(table["capped"], exact > 0.1)


@pytest.mark.parametrize("command", ["score", "predict"])
def test_every_form_of_output_holds_the_same_verdicts(guard, linear, server, x, tmp_path, command):
    arguments = [command, linear.bundle if command == "score" else server.grpc, linear.data]
    verdicts = Guard.load(linear.bundle).predict(x)

    code, out, _ = guard(*arguments, "-o", tmp_path / "s.npz")
    assert code == 0
    assert f"Flagged {verdicts.brittle.sum()} of 1,500 rows" in out
    saved, as_json = np.load(tmp_path / "s.npz"), json.loads(guard(*arguments, "--json")[1])
    rows = list(csv.DictReader(io.StringIO(guard(*arguments)[1])))
    assert list(rows[0]) == [
        "prediction",
        "logit_margin",
        "margin",
        "risk",
        "brittle",
        *(f"scores_{number}" for number in range(5)),
        "confirmed",
        "proven",
        "uncovered",
        "reason",
    ]
    for name in (*list(rows[0])[:5], "uncovered"):
        for column in (saved[name], as_json[name], [row[name] for row in rows]):
            np.testing.assert_array_equal(np.float32(column), getattr(verdicts, name))
