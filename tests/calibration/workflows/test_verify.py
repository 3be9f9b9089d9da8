"""`guard verify`, and proofs in a calibration's report and in an audit."""

import json

import numpy as np
import pandas as pd
import pytest
from onnx.helper import make_node

import calibration
from calibration.running import proof_tasks
from guard import Guard
from support.forests import random_forest
from support.graphs import exact_margin, make_model, random_linear, random_rows, run_onnx, save
from support.outside import shared

pytestmark = pytest.mark.slow

TREES = random_forest(np.random.default_rng(3), features=3, outputs=3, trees=12)


@pytest.fixture
def job(tmp_path):
    np.save(tmp_path / "x.npy", np.float32(np.random.default_rng(1).uniform(1, 2, (900, 3))))
    return [save(TREES, tmp_path), tmp_path / "x.npy", "--eps", 0.06]


def test_a_linear_model_leaves_no_row_undecided(guard, linear, tmp_path):
    code, out, _ = guard(
        "verify", linear.bundle, linear.data, "--limit", 200, "-o", tmp_path / "v.npz", "--json"
    )
    x, found = np.load(linear.data)["x"][:200], np.load(tmp_path / "v.npz")
    brittle = exact_margin(linear.weight, linear.bias, x) <= linear.eps
    assert (code, json.loads(out)["undecided_rows"]) == (0, 0)
    assert found["confirmed"].tolist() == brittle.tolist() == (~found["proven"]).tolist()
    assert (linear.logits(found["example"]).argmax(1) != found["prediction"])[brittle].all()
    assert np.isnan(found["example"][~brittle]).all()


def test_a_run_that_was_stopped_resumes_to_the_same_result(guard, job, tmp_path, monkeypatch):
    real, chunks = proof_tasks.Verify.__call__, []

    def stopping(task, classifier, x):
        chunks.append(len(x))
        if len(chunks) == 4:
            raise KeyboardInterrupt
        return real(task, classifier, x)

    with monkeypatch.context() as patch:
        patch.setattr(proof_tasks.Verify, "__call__", stopping)
        assert guard("verify", *job, "-o", tmp_path / "v.csv")[0] != 0
        code, _, progress = guard("verify", *job, "-o", tmp_path / "v.csv")
    assert (code, "Verifying" in progress) == (0, True)
    assert sum(chunks[4:]) < 900

    assert guard("verify", *job, "-o", tmp_path / "whole.csv")[0] == 0
    assert (tmp_path / "v.csv").read_text() == (tmp_path / "whole.csv").read_text()
    assert list(pd.read_csv(tmp_path / "v.csv")) == ["prediction", "confirmed", "proven"]


def test_an_operator_without_bounds_proves_nothing_and_is_named(guard, tmp_path):
    nodes = [make_node("Tanh", ["x"], ["h"]), make_node("MatMul", ["h", "w"], ["y"])]
    model = save(make_model(nodes, ["N", 12], ["N", 3], w=random_linear(3)[0]), tmp_path)
    found = calibration.verify(model, random_rows(40), eps=0.05)
    assert (found.proven.any(), found.confirmed.any()) == (False, True)
    assert "Tanh" in found.why_no_proofs
    np.save(tmp_path / "x.npy", random_rows(400))
    for flags in (["--scorer", "verified"], ["--prove", 5]):
        code, _, error = guard(
            "calibrate", model, tmp_path / "x.npy", "--eps", 0.05, "-o", tmp_path / "b", *flags
        )
        assert (code, "Tanh" in error, flags[0] in error) == (2, True, True)


def test_the_default_calibration_of_trees_is_exact_on_unseen_rows(tmp_path):
    truth = np.load(shared("tables/xgb100d4_magic.npz"))
    model, out = shared("tables/xgb100d4_magic.onnx"), tmp_path / "magic"
    report = calibration.calibrate(model, truth["x"][:300], eps=truth["eps"].item(), out=out).report
    assert (report.scorer, report.guarantee.proven) == ("verified", True)
    assert (report.recall, report.false_positive_rate) == (1, 0)
    assert (report.proofs.undecided_ratio, report.proofs.recall_against_any_attack) == (0, 1)
    assert Guard.load(out).predict(truth["x"]).brittle.tolist() == truth["brittle"].tolist()


def test_trees_need_no_brittle_row_and_a_share_gives_their_eps(job, tmp_path):
    model, x = job[0], np.load(job[1])
    report = calibration.calibrate(model, x[:50], eps=1e-6, out=tmp_path / "b").report
    assert (report.brittle_ratio, report.logits_only) == (0, None)
    calibration.calibrate(model, x, flag_share=0.1, out=tmp_path / "b")
    unseen = np.float32(np.random.default_rng(9).uniform(1, 2, (3000, 3)))
    assert 0.08 <= Guard.load(tmp_path / "b").predict(unseen).brittle.mean() <= 0.12


def test_ten_rows_are_enough_for_a_proven_flag(job):
    x = np.load(job[1])
    brittle = calibration.verify(job[0], x, eps=0.06).confirmed
    few = np.concatenate([x[brittle][:4], x[~brittle][:6]])
    report = calibration.calibrate(job[0], few, eps=0.06).report
    assert (report.brittle_ratio, report.recall, report.false_positive_rate) == (0.4, 1, 0)


def test_the_undecided_share_of_trees_is_the_served_one(job, tmp_path):
    x, out = np.load(job[1])[:300], tmp_path / "b"
    proofs = calibration.calibrate(job[0], x, eps=0.1, max_nodes=1, out=out).report.proofs
    served = Guard.load(out).predict(x, outputs=["guard_confirmed", "guard_proven"])
    assert proofs.undecided_ratio == np.mean(~served.confirmed & ~served.proven) > 0


def test_an_audit_of_trees_always_gives_the_shares(guard, job, tmp_path):
    others = np.float32(np.random.default_rng(9).uniform(1, 2, (60, 3)))
    calibration.calibrate(job[0], others, eps=0.06, out=tmp_path / "b")
    code, out, _ = guard("audit", tmp_path / "b", job[1], "--json")
    found = calibration.verify(job[0], job[1], eps=0.06)
    proofs = json.loads(out)["proofs"]
    assert (code, proofs["recall_against_any_attack"], proofs["undecided_ratio"]) == (0, 1, 0)
    assert proofs["confirmed_ratio"] == pytest.approx(found.confirmed.mean())
    changed = found.example[found.confirmed]
    assert (run_onnx(TREES, changed).argmax(1) != found.prediction[found.confirmed]).all()


def test_a_network_gets_the_shares_only_with_prove(guard, linear, tmp_path):
    assert json.loads((linear.bundle / "report.json").read_text())["proofs"] is None
    out = tmp_path / "b"
    proofs = calibration.calibrate(linear.bundle, linear.data, prove=200, out=out).report.proofs
    assert (proofs.rows, proofs.undecided_ratio) == (200, 0)
    assert proofs.recall_against_any_attack_interval[0] < proofs.recall_against_any_attack <= 1
    assert "Confirmed brittle, by an example" in (out / "report.html").read_text()

    x = random_rows(300, seed=8)
    np.save(tmp_path / "x.npy", x)
    audited = json.loads(guard("audit", out, tmp_path / "x.npy", "--prove", 300, "--json")[1])
    brittle = exact_margin(linear.weight, linear.bias, x) <= linear.eps
    assert audited["proofs"]["proven_ratio"] == pytest.approx(1 - brittle.mean())
    recall = Guard.load(out).predict(x).brittle[brittle].mean()
    assert audited["proofs"]["recall_against_any_attack"] == pytest.approx(recall)
