"""The probes that are made from a bundle, and how replies are compared with its model."""

from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit, log_softmax, softmax

import calibration
from guard.bundle.folder import read_bundle
from guard.detection import model_copy
from guard.detection.activations import recover_logits
from guard.detection.agreement import Agreement, Outputs, rounding_error
from guard.detection.coverage import Coverage
from guard.detection.model_copy import ModelCopy
from guard.detection.probes import DEFAULT_TOLERANCE
from guard.server.core import event_loop
from guard.server.core.reply_checks import ReplyChecks
from support.bundles import NO_CHECKS, PLAIN
from support.forests import LEVELS, random_forest
from support.graphs import linear_model, random_linear, random_rows, save

STORED = sorted((Path(__file__).parents[2] / "fixtures").glob("bundle-*"))
LOGITS = np.float32([[0, 1, 2], [-200, 30, 1], [3, -3, 0], [0.1, 0, -0.2]])
ACTIVATIONS = {
    "none": np.asarray,
    "softmax": lambda z: softmax(z, 1),
    "log_softmax": lambda z: log_softmax(z, 1),
    "sigmoid": expit,
}
FORMS = {
    "float64": np.float64,
    "float16": np.float16,
    "six places": lambda scores: scores.round(6),
    "four places": lambda scores: scores.round(4),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_rounded_scores_agree_and_a_changed_models_do_not(activation, form):
    function = ACTIVATIONS[activation]
    own = Outputs(LOGITS, function(LOGITS))
    agreement = Agreement(activation, own, is_half=False)

    def difference(logits):
        replied = FORMS[form](function(np.float64(logits)))
        return agreement.difference(replied, own, rounding_error(replied, own.scores)).max()

    step = 0.2 if form == "float16" else 0.02
    assert difference(LOGITS) <= DEFAULT_TOLERANCE < difference(LOGITS + np.float32([step, 0, 0]))


def test_a_library_may_leave_out_the_column_of_class_0():
    logits = np.float32([[0, -3], [0, 0.5], [0, 20]])
    own = Outputs(logits, softmax(logits, 1))
    agreement = Agreement("sigmoid_pair", own, is_half=False)
    assert agreement.difference(own.scores[:, 1:], own).max() == 0
    assert agreement.difference(own.scores[:, :1], own).min() > DEFAULT_TOLERANCE


def test_a_forests_votes_do_not_count_as_rounded():
    votes = np.float32([[0.25, 0.75], [0.5, 0.5]])
    assert (rounding_error(votes, votes), rounding_error(votes, votes + 1e-4)) == (0, 5e-4)


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_a_saturated_or_rounded_probability_gives_a_gap_that_is_not_too_large(activation):
    assert 100 < np.ptp(recover_logits(np.float32([[1, 0]]), activation)) < 125
    logits = np.float64([[15, -15]] if activation == "sigmoid" else [[15, 0]])
    rounded = ACTIVATIONS[activation](logits).round(6)
    assert 14 < np.ptp(recover_logits(rounded, activation, 5e-7)) <= np.ptp(logits)


@pytest.mark.parametrize("folder", STORED, ids=lambda folder: folder.name)
def test_a_stored_bundle_gains_probes_on_both_sides_of_its_boundary(folder):
    copy = ModelCopy(read_bundle(folder).for_sidecar())
    assert copy.fault is None
    assert len(np.unique(copy.model.decision.decide(copy.probe_outputs.logits), axis=0)) > 1


def test_a_tables_probes_are_rows_that_it_could_hold(scorecard_bundle):
    bundle = read_bundle(scorecard_bundle)
    probes = ModelCopy(bundle).probes
    assert (
        Coverage(bundle.manifest.model.input, bundle.manifest.preprocessing).reasons(probes) is None
    )
    _, debt, kids, age, home = probes.T
    assert (np.rint([kids, age]) == [kids, age]).all()
    assert (set(home[~np.isnan(home)]), np.isnan(debt).any()) == ({0, 1, 2}, True)
    assert (35 < np.median(age) < 55, age.std() > 5) == (True, True)


def test_probes_lie_just_on_both_sides_of_each_threshold(tmp_path):
    model = random_forest(np.random.default_rng(3), features=3, outputs=3, trees=12)
    sample = np.random.default_rng(2).uniform(1, 2, (40, 3))
    calibration.calibrate(save(model, tmp_path), sample, eps=0.06, out=tmp_path / "b", **NO_CHECKS)
    offsets = ModelCopy(read_bundle(tmp_path / "b")).probes[:, :, None] - LEVELS
    for side in (offsets, -offsets):
        assert ((side > 1e-6) & (side < 1e-4)).any(axis=0).all()


def test_the_stored_probes_do_not_give_an_outlier_away(tmp_path):
    model, stored = save(linear_model(*random_linear(classes=2)), tmp_path), []
    for salary in (1e3, 7e3):
        x = random_rows(300)
        x[17, 4] = salary
        calibration.calibrate(model, x, eps=0.3, effort="fast", out=tmp_path / f"{salary}", **PLAIN)
        stored.append(read_bundle(tmp_path / f"{salary}").files["probes.npz"])
    assert stored[0] == stored[1]


def test_a_costly_copy_checks_a_sample_of_the_rows(linear, monkeypatch):
    monkeypatch.setattr(model_copy, "CHEAP_SECONDS", 0)
    copy, x = ModelCopy(read_bundle(linear.bundle)), random_rows(500)
    copy.seconds = 0.03

    async def checked():
        checks = ReplyChecks(copy, acts=True)
        assert not len(checks.sample(np.arange(500), seconds_left=0.05))
        rows = checks.sample(np.arange(500), None)
        assert len(checks.sample(np.arange(500), None)) < len(rows) == 3
        return rows, await checks.check(x, linear.logits(x) + 1, 0, rows)

    rows, found = event_loop.run(checked())
    assert (copy.is_cheap, found.mismatched.tolist()) == (False, rows.tolist())
