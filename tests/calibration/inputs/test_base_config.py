"""--like, and a bundle as MODEL."""

import json
import shutil

import numpy as np
import pytest

import calibration
from calibration.config import CalibrateSettings, VerifySettings
from calibration.inputs.base_config import resolve
from calibration.inputs.problem import load_problem
from guard import GuardError
from guard.bundle.folder import read_manifest
from support.graphs import exact_margin, linear_model, random_linear, random_rows, save
from support.outside import ROOT
from support.tables import applicants, scorecard

pytestmark = pytest.mark.slow

SCALE = np.geomspace(0.5, 2, 12)


@pytest.fixture(scope="module")
def first(tmp_path_factory, linear):
    """A bundle in which hardly a setting has its default."""
    out = tmp_path_factory.mktemp("first") / "first"
    calibration.calibrate(
        linear.model,
        random_rows(300),
        out=out,
        **{"eps": 0.3, "norm": "l2", "effort": "fast", "seed": 3, "recall": 0.9},
        **{"scorer": "logit", "report_examples": 0, "gates": {"max_flagged_ratio": 0.9}},
        **{"mean": 0.1, "std": 2, "scale": SCALE, "freeze": [4], "class_names": list("abcde")},
    )
    return out


def test_a_bundle_as_model_gives_the_same_calibration(first):
    report = calibration.calibrate(first, random_rows(300)).report
    earlier = json.loads((first / "report.json").read_text())
    assert report.calibration_id == earlier["calibration_id"]
    assert vars(report.model) == earlier["model"]


def test_like_keeps_every_setting_that_no_flag_names(guard, first, tmp_path):
    weight, bias = random_linear(classes=5, seed=1)
    model = save(linear_model(weight, bias), tmp_path)
    np.save(tmp_path / "x.npy", x := random_rows(300, seed=2))
    flags = ["--like", first, "--norm", "linf", "--eps=0.15", "-o", tmp_path / "b", "--json"]
    code, output, _ = guard("calibrate", model, tmp_path / "x.npy", *flags)
    assert code == 0
    earlier = json.loads((first / "report.json").read_text())
    report = json.loads(output)
    assert report["settings"] == earlier["settings"] | {"norm": "linf", "eps": 0.15}
    assert [gate["limit"] for gate in report["gates"]] == [0.9]
    assert report["class_names"] == list("abcde")
    scale = np.where(np.arange(12) == 4, 0, SCALE)
    logits = (x - 0.1) / 2 @ weight + bias
    slopes = np.abs((weight.T[logits.argmax(1)][:, None] - weight.T) * scale / 2).sum(axis=2)
    exact = ((logits.max(1, keepdims=True) - logits + (slopes == 0)) / (slopes + 1e-12)).min(1)
    np.testing.assert_allclose(np.load(tmp_path / "b/margins.npz")["margin"], exact, 0.02, 1e-4)


def test_margins_take_the_norm_from_the_bundle(guard, linear, first, tmp_path):
    np.save(tmp_path / "x.npy", x := random_rows(9))
    plain = ["--mean=0", "--std=1", "--scale", ",".join("1" * 12), "-o", tmp_path / "m.npz"]
    assert guard("margins", first, tmp_path / "x.npy", *plain)[0] == 0
    weight = np.where(np.arange(12)[:, None] == 4, 0, linear.weight)  # Still frozen.
    bias = linear.bias + x[:, 4:5] * linear.weight[4]
    exact = exact_margin(weight, bias, x, "l2")
    np.testing.assert_allclose(np.load(tmp_path / "m.npz")["margin"], exact, 0.02, 1e-4)


def test_a_tables_threat_model_and_decision_carry_over(scorecard_bundle, tmp_path):
    manifest = read_manifest(scorecard_bundle)
    rows = applicants(800)
    for problem in (
        load_problem(scorecard_bundle, rows),
        load_problem(save(scorecard(), tmp_path), rows, like=scorecard_bundle),
    ):
        assert problem.preprocessing == manifest.preprocessing
        assert problem.model.spec == manifest.model


def test_a_bundle_with_features_gives_its_plain_model(cascade):
    problem = load_problem(cascade, random_rows(9))
    assert [output.name for output in problem.model.proto.graph.output] == ["y"]


def test_every_released_bundle_serves_as_model():
    manifests = sorted(ROOT.glob("tests/fixtures/**/manifest.json"))
    plain = [path for path in manifests if not read_manifest(path.parent).preprocessing.table]
    assert len(plain) >= 3
    for path in plain:
        old = read_manifest(path.parent).preprocessing
        rows = np.random.default_rng(0).uniform(*old.bounds or (0, 1), (9, *old.row_shape))
        problem = load_problem(path.parent, rows.clip(*old.limits()))
        assert (problem.preprocessing.mean, problem.preprocessing.scale) == (old.mean, old.scale)


def test_a_bundle_without_its_report_passes_on_the_same(first, tmp_path):
    shutil.copytree(first, tmp_path / "b", ignore=shutil.ignore_patterns("report.*"))
    report = calibration.calibrate(tmp_path / "b", random_rows(300)).report
    assert report.calibration_id == read_manifest(first).calibration_id
    assert (report.gates[0].limit, report.settings["report_examples"]) == (0.9, 0)


@pytest.mark.parametrize("is_stored", [False, True])
def test_like_inherits_what_the_user_said_of_the_outputs_and_no_more(first, tmp_path, is_stored):
    bundle = shutil.copytree(first, tmp_path / "b")
    manifest = json.loads((bundle / "manifest.json").read_text())
    asked = manifest["settings"]
    assert (asked["drop_output"], asked["score_type"]) == ([], None)
    asked |= {"drop_output": ["aux"], "score_type": "logit", "max_nodes": 7}
    if is_stored:
        manifest |= {"format_version": 5, "settings": {}}
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    if is_stored:
        report = {"calibration_id": read_manifest(bundle).calibration_id, "settings": asked}
        (bundle / "report.json").write_text(json.dumps(report))
    settings, _ = resolve(VerifySettings, "new.onnx", {"like": bundle, "seed": 0})
    assert (settings.drop_output, settings.score_type, settings.top_k) == (("aux",), "logit", None)
    assert (settings.eps, settings.seed, settings.max_nodes) == (0.3, 0, 1_000_000)
    assert resolve(VerifySettings, bundle, {})[0].drop_output == ("aux",)


def test_a_stored_bundle_passes_on_its_gates_or_stops_without_its_report(tmp_path):
    bundle = shutil.copytree(ROOT / "tests/fixtures/bundle-v4-verified", tmp_path / "b")
    rows = ROOT / "tests/fixtures/forest-rows.npy"
    gate = {"name": "max_flagged_ratio", "limit": 0.9, "value": 0.1, "passed": True}
    report = json.loads((bundle / "report.json").read_text())
    (bundle / "report.json").write_text(json.dumps(report | {"gates": [gate]}))
    assert [each.limit for each in calibration.calibrate(bundle, rows).report.gates] == [0.9]
    (bundle / "report.json").unlink()
    with pytest.raises(GuardError, match=r"restore that file.*--accept lost-report"):
        calibration.calibrate(bundle, rows)
    accepted = calibration.calibrate(bundle, rows, accept="lost-report").report
    assert (accepted.gates, accepted.accepted) == ([], ["lost-report"])


def test_a_flagged_share_replaces_the_inherited_eps(first):
    settings, _ = resolve(CalibrateSettings, first, {"flag_share": 0.1})
    assert (settings.flag_share, settings.recall) == (0.1, 0.9)


def test_refusals(first, tmp_path):
    narrow = save(linear_model(*random_linear(classes=5, features=3)), tmp_path)
    with pytest.raises(GuardError, match=r"has settings for the features.*leave --like out"):
        load_problem(narrow, random_rows(9, features=3), like=first)
    with pytest.raises(GuardError, match="--output cannot change the model in a bundle"):
        load_problem(first, random_rows(9), output="y")
    with pytest.raises(GuardError, match="--drop-output cannot change the model in a bundle"):
        load_problem(first, random_rows(9), drop_output="y")
    with pytest.raises(GuardError, match=r"cannot load the bundle .* it is a file"):
        load_problem(narrow, random_rows(9), like=narrow)
