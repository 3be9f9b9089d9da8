import csv
import json
from dataclasses import replace

import numpy as np
import pytest
from onnx import numpy_helper
from onnx.helper import make_node

import calibration
from guard import Guard, GuardError
from guard.bundle.folder import read_bundle, read_manifest
from support.bundles import PLAIN, save_bundle
from support.graphs import exact_margin, linear_model, random_linear, random_rows, save
from support.tables import applicants, enumerated_margins, logit, scorecard

pytestmark = pytest.mark.slow

QUICK = {"scorer": "logit", "report_examples": 0}


@pytest.fixture(scope="module")
def retrained(linear, tmp_path_factory):
    """`linear` with other weights, which takes its data normalised."""
    folder = tmp_path_factory.mktemp("retrained")
    weight = linear.weight + 0.4 * random_linear(classes=5, seed=5)[0]
    model = save(linear_model(2 * weight, linear.bias), folder)
    out = folder / "retrained"
    calibration.calibrate(model, random_rows(500), like=linear.bundle, std=2, out=out, **QUICK)
    return replace(linear, weight=weight, model=model, bundle=out)


def closed_form(model, x, eps):
    return model.logits(x).argmax(1), exact_margin(model.weight, model.bias, x) <= eps


def test_two_linear_models_give_the_closed_form(guard, linear, retrained, tmp_path):
    x = random_rows(600, seed=3)
    x[-50:] = x[:50]
    y = linear.logits(x + 0.2 * random_rows(600, seed=4)).argmax(1)
    np.savez(tmp_path / "x.npz", x=x, y=y)
    (before, was), (after, now) = (closed_form(m, x, linear.eps) for m in (linear, retrained))
    job = (linear.bundle, retrained.bundle, tmp_path / "x.npz", "-o", tmp_path / "rows.csv")
    code, output, _ = guard("compare", *job, "--json")
    assert code == 0
    result = json.loads(output)
    with (tmp_path / "rows.csv").open() as file:
        rows = list(csv.DictReader(file))

    truth = {"changed": before != after, "newly_brittle": now & ~was, "newly_robust": was & ~now}
    for name, expected in truth.items():
        assert result[f"{name}_rows"] == expected.sum() > 20
        assert [row[name] == "1" for row in rows] == expected.tolist()
    assert result["repeated_rows"] == 50
    assert result["brittle"]["change"] == pytest.approx(now.mean() - was.mean())
    assert result["robust_accuracy"]["new_rows"] == np.sum((after == y) & ~now)
    assert (
        result["flagged"]["new_rows"] == Guard.load(retrained.bundle).predict(x / 2).brittle.sum()
    )
    assert len(result["classes"]) == 5
    for each in result["classes"]:
        inside = y == each["number"]
        assert each["changed_rows"] == truth["changed"][inside].sum()
        assert each["brittle"]["gained_rows"] == truth["newly_brittle"][inside].sum()
    top = result["transitions"][0]
    assert top["rows"] == np.sum((before == top["old"]) & (after == top["new"]))
    assert top["rows"] == np.bincount((5 * before + after)[before != after]).max()
    assert "differ in --mean or --std" in result["warnings"][0]


def test_only_eps_and_another_eps_give_it_too(linear, retrained, tmp_path):
    x = random_rows(300, seed=3)
    options = {"eps": 0.1, "only_eps": True, "report": tmp_path / "page.html"}
    result = calibration.compare(linear.bundle, retrained.bundle, x, **options)
    for side, model in (("old", linear), ("new", retrained)):
        assert result.table[f"{side}_brittle"].tolist() == closed_form(model, x, 0.1)[1].tolist()
    assert result.new.triage.skipped_rows > 0
    assert [each.rows for each in result.classes] == np.bincount(
        linear.logits(x).argmax(1)
    ).tolist()
    assert "were skipped as too far" in (tmp_path / "page.html").read_text()


def test_a_bundle_is_no_different_from_itself_and_its_margins_are_reused(guard, linear):
    gates = ["--max-changed-ratio=0", "--max-brittle-increase=0", "--max-accuracy-drop=0"]
    code, output, progress = guard("compare", linear.bundle, linear.bundle, linear.data, *gates)
    assert code == 0
    assert "not clearly more or less brittle" in output
    assert "0 changed their prediction, 0 became brittle and 0 became" in " ".join(output.split())
    assert progress == ""


def test_each_gate_holds_its_own_figure(guard, linear, retrained, tmp_path):
    x = random_rows(200, seed=3)
    np.savez(tmp_path / "x.npz", x=x, y=linear.logits(x).argmax(1))
    (before, was), (after, now) = (closed_form(m, x, linear.eps) for m in (linear, retrained))
    flags = [Guard.load(m.bundle).predict(x / s).brittle for m, s in ((linear, 1), (retrained, 2))]
    figures = {
        "max_changed_ratio": np.mean(before != after),
        "max_newly_brittle_ratio": np.mean(now & ~was),
        "max_brittle_increase": now.mean() - was.mean(),
        "max_flagged_increase": flags[1].mean() - flags[0].mean(),
        "max_accuracy_drop": np.mean(before != after),
        "max_robust_accuracy_drop": np.mean(~was) - np.mean((before == after) & ~now),
    }
    limits = [f"--{name.replace('_', '-')}=0.05" for name in figures]
    job = (linear.bundle, retrained.bundle, tmp_path / "x.npz", "--report", tmp_path / "p.html")
    code, output, errors = guard("compare", *job, *limits, "--json")
    gates = json.loads(output)["gates"]
    assert {gate["name"]: gate["value"] for gate in gates} == pytest.approx(figures)
    assert [gate["passed"] for gate in gates] == [value <= 0.05 for value in figures.values()]
    assert code == 1
    assert "--max-changed-ratio 0.05 failed" in errors
    assert "This release failed a gate" in (tmp_path / "p.html").read_text()


def test_no_gate_on_margins_passes_where_the_attacks_are_unequal(linear, tmp_path):
    rounding = linear_model(linear.weight * 50, linear.bias * 50, "Round")
    rounding.graph.node[-1].output[0] = "whole"
    rounding.graph.node.append(make_node("MatMul", ["whole", "eye"], ["y"]))
    rounding.graph.initializer.append(numpy_helper.from_array(np.eye(5, dtype="f"), "eye"))
    options = {"eps": linear.eps, "recall": 0.5, "effort": "fast", "out": tmp_path / "b"}
    calibration.calibrate(save(rounding, tmp_path), random_rows(100), **options, **PLAIN)
    gates = {"max_changed_ratio": 1, "max_newly_brittle_ratio": 1, "max_brittle_increase": 1}
    result = calibration.compare(linear.bundle, tmp_path / "b", random_rows(30), gates=gates)
    assert [gate.passed for gate in result.gates] == [True, False, False]
    assert "with its gradients, and the new one" in result.gates[1].why_unreliable


def test_tables_whose_bundles_code_their_texts_differently(scorecard_bundle, tmp_path):
    """The new one is the same model with a lower cut-off, and it has seen one more home."""
    rows = applicants(800)
    rows.loc[:20, "home"] = "boat"
    new = tmp_path / "new"
    model = scorecard()
    homes = next(a for a in model.graph.node[2].attribute if a.name == "cats_strings")
    homes.strings.reverse()
    weight = numpy_helper.to_array(model.graph.initializer[0])[[0, 1, 2, 3, 6, 5, 4]]
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(weight, "w"))
    options = {"like": scorecard_bundle, "cutoff": 0.15, "out": new, **QUICK}
    calibration.calibrate(save(model, tmp_path), rows, **options)

    frame = applicants(150, seed=1)
    frame.loc[:4, "home"] = "boat"
    result = calibration.compare(scorecard_bundle, new, frame, report=tmp_path / "page.html")
    assert (result.uncovered_rows, result.table["row"][0]) == (5, 5)
    for side, cutoff in (("old", 0.2), ("new", 0.15)):
        level = np.log(cutoff / (1 - cutoff))
        denied = logit(frame[5:]) > level
        margin = enumerated_margins(frame[5:], level, "linf", rows)
        assert result.table[f"{side}_prediction"].tolist() == denied.tolist()
        assert (
            result.table[f"{side}_brittle"].tolist() == (denied & (margin <= 0.4 + 1e-6)).tolist()
        )
    page = (tmp_path / "page.html").read_text()
    assert "The cut-off was 0.2, and is now 0.15" in page
    assert "&lt;b&gt;deny" in page
    assert "<b>deny" not in page


def changed_manifest(manifest, preprocessing=None, decision=None, **changes):
    rule = replace(manifest.model.decision, **decision or {})
    return {
        "preprocessing": replace(manifest.preprocessing, **preprocessing or {}),
        "model": replace(manifest.model, decision=rule),
        **changes,
    }


@pytest.mark.parametrize(
    ("changes", "cause", "remedy"),
    [
        ({"eps": 0.5}, "threat models differ: eps is 0.4 in", "give --eps"),
        ({"norm": "l2"}, "threat models differ: --norm is 'linf' in", "--like"),
        ({"preprocessing": {"bounds": (-9, 99)}}, "--bounds is none in", "--like"),
        ({"preprocessing": {"scale": (1, 0, 2.5, 10, 0)}}, "the scale of 'debt'", "--like"),
        ({"preprocessing": {"feature_bounds": None}}, "the range of 'kids'", "--like"),
        ({"preprocessing": {"columns": tuple("abcde")}}, "inputs differ", "the same data"),
        ({"preprocessing": {"table": None}}, "'home' is 'text' in", "the same data"),
        ({"decision": {"flips": ()}}, "threat models differ: --flips", "--like"),
        ({"class_names": ("<b>deny", "grant")}, "classes differ: class 0", "the same order"),
    ],
)
def test_bundles_that_differ_are_refused(guard, scorecard_bundle, tmp_path, changes, cause, remedy):
    bundle = read_bundle(scorecard_bundle)
    save_bundle(bundle, tmp_path / "new", **changed_manifest(bundle.manifest, **changes))
    code, _, errors = guard("compare", scorecard_bundle, tmp_path / "new", "unread.csv")
    assert code == 2
    assert cause in errors
    assert remedy in errors.rpartition(";")[2]


def test_other_refusals(guard, linear, cascade, scorecard_bundle, tmp_path):
    np.save(tmp_path / "x.npy", random_rows(9))
    for arguments, message in [
        ([cascade], "classes differ: their number is 5 in"),
        ([scorecard_bundle], "inputs differ: a row's shape is [12] in"),
        ([linear.model], "it is a file"),
        ([linear.bundle, "--max-accuracy-drop=0"], "needs labels"),
        ([linear.bundle, "--max-changed-ratio=5"], "give a number from 0 to 1"),
        ([linear.bundle, "-o", tmp_path / "p.html"], "for a page, give --report"),
        ([linear.bundle, "--report", tmp_path / "x.npy"], "ends in .html"),
    ]:
        code, _, errors = guard("compare", linear.bundle, *arguments, tmp_path / "x.npy")
        assert code == 2
        assert message in errors
    with pytest.raises(GuardError, match="no row is covered by both"):
        calibration.compare(scorecard_bundle, scorecard_bundle, applicants(9).assign(home="boat"))


def test_like_leaves_a_bundles_model_its_own_normalisation(linear, retrained):
    result = calibration.calibrate(retrained.bundle, random_rows(500), like=linear.bundle, **QUICK)
    assert result.report.calibration_id == read_manifest(retrained.bundle).calibration_id
