import json
import re

import pytest

import calibration
from guard import Guard, GuardError
from support.bundles import PLAIN
from support.graphs import exact_margin, random_rows

pytestmark = pytest.mark.slow

QUICK = {"effort": "fast", "report_examples": 0}


@pytest.mark.parametrize("only_eps", [False, True])
def test_that_share_of_unseen_rows_is_flagged_under_the_promise(linear, tmp_path, only_eps):
    out = tmp_path / "b"
    result = calibration.calibrate(
        linear.model, random_rows(5000), flag_share=0.1, only_eps=only_eps, out=out, **QUICK
    )
    eps = json.loads((out / "manifest.json").read_text())["eps"]
    unseen = random_rows(20_000, seed=7)
    flagged = Guard.load(out).predict(unseen).brittle
    assert 0.08 <= flagged.mean() <= 0.12
    assert flagged[exact_margin(linear.weight, linear.bias, unseen) <= eps].mean() >= 0.95
    assert (result.report.triage is not None) == only_eps
    assert f"at most {eps:g} in" in " ".join(str(result).split())


def test_the_rows_that_a_refusal_asks_for_are_enough(linear):
    options = {"flag_share": 0.2, "scorer": "logit", **QUICK}
    with pytest.raises(GuardError, match="held-out rows are brittle") as refusal:
        calibration.calibrate(linear.model, random_rows(400), **options)
    rows = int(re.search(r"give about ([\d,]+) rows", str(refusal.value))[1].replace(",", ""))
    report = calibration.calibrate(linear.model, random_rows(rows), **options).report
    assert 59 <= report.guarantee.brittle_rows <= 3 * 59


def test_with_only_eps_no_held_out_row_has_a_say_in_eps(linear):
    x, options = random_rows(1200), {"flag_share": 0.3, "only_eps": True, **PLAIN, **QUICK}
    first = calibration.calibrate(linear.model, x, **options)
    held_out = first._records.bundle.arrays("held_out.npz")["row"]
    x[held_out] = random_rows(len(held_out), seed=9)
    second = calibration.calibrate(linear.model, x, **options).report
    assert second.eps == first.report.eps
    assert second.threshold != first.report.threshold


def test_with_only_eps_too_few_rows_are_refused_early_and_the_advice_is_enough(linear):
    options = {"flag_share": 0.2, "only_eps": True, **PLAIN, **QUICK}
    with pytest.raises(GuardError, match="flags about 60 of the 300 rows") as refusal:
        calibration.calibrate(linear.model, random_rows(300), **options)
    rows = int(re.search(r"give about ([\d,]+) rows", str(refusal.value))[1].replace(",", ""))
    assert calibration.calibrate(linear.model, random_rows(rows), **options).report.passed


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--flag-share=0.1", "--eps=0.1"], "cannot go with --eps; give only one"),
        (["--flag-share=10"], "give a share between 0 and 1"),
        (["--flag-share=0.001"], "give about 300,000 rows"),
        ([], "--eps is missing"),
        ([], "for a table a file of --tolerances"),
    ],
)
def test_refusals(guard, linear, tmp_path, flags, message):
    code, _, errors = guard("calibrate", linear.model, linear.data, *flags, "-o", tmp_path / "b")
    assert code == 2
    assert message in errors
