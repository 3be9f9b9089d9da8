"""Recall by class, on linear models with a rare class whose logit is steeper than the others'.

The logit margin overstates that class's margins by 1/0.6, so it flags 60% of its brittle rows.
"""

import html
import json
import re

import numpy as np
import pytest

import calibration
from guard import Guard
from support.bundles import PLAIN
from support.graphs import linear_model, save

pytestmark = pytest.mark.slow

EPS, COMMON, RARE = 0.1, 2400, 120
STEEP = 2 / 0.6 - 1
NAMES = ["left", "right", "<b>rare\x1b[2J", "always"]
SHOWN = '"<b>rare?[2J"'
# The last class is the lowest, unless its bias is raised.
WEIGHT, BIAS = np.array([[-1, 1, 0, 0], [0, 0, STEEP, 0]]), np.array([0, 0, 0, -30.0])


def rows_at(rare_margins):
    """Half of the common rows are brittle. The rare ones follow, that far from class 1."""
    common = np.c_[np.linspace(-2 * EPS, 2 * EPS, COMMON), np.full(COMMON, -9)]
    rare = np.c_[np.full(len(rare_margins), 9), (9 + (1 + STEEP) * rare_margins) / STEEP]
    return np.float32(np.vstack([common, rare]))


X = rows_at((np.arange(RARE) + 0.5) * 2 * EPS / RARE)


def calibrated(folder, x=X, weight=WEIGHT, bias=BIAS, activation="Identity", **options):
    """The summary on one line, the page, and report.json."""
    options = {"class_names": NAMES, "effort": "fast", **PLAIN, **options}
    model = save(linear_model(weight, bias, activation), folder)
    result = calibration.calibrate(model, x, eps=EPS, out=folder / "b", **options)
    page = (folder / "b/report.html").read_text()
    return " ".join(str(result).split()), page, json.loads((folder / "b/report.json").read_text())


def below(report):
    return [each for each in report["classes"] if each["below_promise"]]


@pytest.mark.parametrize(
    "rule",
    [{}, {"min_confidence": 0.5}, {"top_k": 2, "bias": np.abs(BIAS)}],
    ids=["highest", "min_confidence", "top_k"],
)
def test_the_class_that_is_missed_is_named_and_no_other(tmp_path, rule):
    summary, page, report = calibrated(tmp_path, **rule)
    (rare,) = below(report)
    served = Guard.load(tmp_path / "b").predict(X[COMMON : COMMON + RARE // 2]).brittle
    assert rare["number"] == 2
    assert rare["by_distinct_input"]["recall"] == served.mean() == 0.6
    assert report["recall"] > 0.95

    said = f"{SHOWN}: 60.0% of 60 brittle inputs (95% interval 46.5% to 72.4%)"
    (warning,) = (each for each in report["warnings"] if said in each)
    assert warning in summary
    assert "60.0% 46.5% to 72.4% 60 clearly below" in summary
    assert warning in html.unescape(page[: page.index("<h2>")])
    assert page.count('class="low"') == 1
    assert "<b>rare" not in page
    assert "\x1b" not in summary


def test_without_a_better_scorer_the_warning_names_the_recall_which_mends_it(tmp_path):
    """Rounded logits have no gradient, so only the logit margin is tried."""
    model = {"weight": 1000 * WEIGHT, "bias": 1000 * BIAS, "activation": "Round"}
    summary, *_ = calibrated(tmp_path, X[::2], **model)
    assert "calibrate with a higher --recall" in summary
    *_, report = calibrated(tmp_path, X[::2], recall=0.99, **model)
    assert report["classes"][2]["recall"] > 0.9


def test_the_scorer_that_the_warning_names_mends_it(tmp_path):
    *_, report = calibrated(tmp_path)
    (scorer,) = re.findall(r"--scorer (\w+) would flag", " ".join(report["warnings"]))
    summary, _, report = calibrated(tmp_path, scorer=scorer)
    assert report["classes"][2]["recall"] > 0.9
    assert "No class is clearly below" in summary


def test_rows_without_a_label_are_a_class_of_their_own(tmp_path):
    """Label 0 is on in the common rows, which lie near label 1, and just off in the rare ones."""
    common = np.c_[np.full(COMMON, 9), X[:COMMON, 0]]
    rare = np.c_[-(np.arange(RARE) + 0.5) * 2 * EPS / RARE, np.full(RARE, -9)]
    model = {"weight": np.diag([1 / 0.6, 1]), "bias": np.zeros(2), "class_names": None}
    x = np.float32(np.vstack([common, rare]))
    summary, page, report = calibrated(tmp_path, x, multi_label=True, **model)
    assert [(each["name"], each["rows"], each["recall"]) for each in below(report)] == [
        ("no label", RARE, 0.6)
    ]
    assert '"no label": 60.0% of 60' in summary
    assert "<bdi>no label</bdi> (clearly below)" in page


def test_copies_of_one_missed_input_are_one_miss(tmp_path):
    margins = np.append(np.linspace(0.1, 0.5, 20), np.full(25, 0.9)) * EPS
    summary, page, report = calibrated(tmp_path, rows_at(margins))
    rare = report["classes"][2]
    assert (rare["brittle_rows"], rare["recall"]) == (45, 20 / 45)
    assert rare["by_distinct_input"]["recall"] == 20 / 21
    assert not below(report)
    assert "No class is clearly below it. A shortfall could go unseen in 1 class" in summary
    assert f"<td>{20 / 45:.1%}" in page


def test_a_thousand_classes_take_a_few_lines(tmp_path):
    """Classes 2 to 8 are steep. Each other one has a flat boundary with the next."""
    rng, classes = np.random.default_rng(0), 1000
    own = np.r_[np.arange(2, 9).repeat(6), rng.integers(9, classes - 1, 2400)]
    rival = np.where(own < 9, 0, own + 1)
    slope = np.where((np.arange(classes) >= 2) & (np.arange(classes) < 9), 9.0, 1.0)
    margin = np.where(own < 9, rng.uniform(0.5, 0.9, len(own)), rng.uniform(0, 2, len(own))) * EPS
    x = np.zeros((len(own), classes), np.float32)
    x[np.arange(len(own)), rival] = 20
    x[np.arange(len(own)), own] = (20 + margin * (1 + slope[own])) / slope[own]
    names = [f"{number}{'x' * 200}" for number in range(classes)]
    summary, page, report = calibrated(tmp_path, x, np.diag(slope), 0 * slope, class_names=names)
    assert [each["number"] for each in below(report)] == list(range(2, 9))
    assert "; and 2 more." in summary
    assert len(summary) < 4500
    assert page[: page.index("<details>")].count('class="low"') == 7
