"""Top-k and min-confidence from calibration to every client, against the rules' definitions."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import calibration
from guard import Client, Guard
from guard.bundle.decision import DecisionRule
from support.graphs import linear_model, random_linear, random_rows, save
from support.rest import outputs_of, send, v2_body
from support.rules import by_definition, differ, swept_margins
from support.running import eventually, serving
from support.wire import MockUpstream, infer

pytestmark = pytest.mark.slow

WEIGHT, BIAS = random_linear(5, 2, seed=3)
NAMES = np.array(["ant", "bee", "cat", "dog", "eel"])
EPS = 0.15
DATA = {"top": random_rows(550, 2), "sure": random_rows(500, 2)}
X = random_rows(100, 2, seed=7)
RULES = {"top": DecisionRule(top_k=3), "sure": DecisionRule(min_confidence=0.6)}
KEYWORDS = {
    "top": {"top_k": 3, "scorer": "cascade", "budget": 12},
    "sure": {"min_confidence": 0.6, "scorer": "verified"},
}
each_rule = pytest.mark.parametrize("name", RULES)


def logits(x):
    return np.float32(x @ WEIGHT + BIAS)


def labels(x):
    """Mostly the highest class, and often one of the next."""
    return logits(x + random_rows(len(x), 2, seed=9)).argmax(1)


@dataclass(frozen=True)
class Calibrated:
    bundle: Path
    report: dict
    decision: np.ndarray  # Of X, like the margins.
    margin: np.ndarray


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    folder, found = tmp_path_factory.mktemp("rules"), {}
    model = save(linear_model(WEIGHT, BIAS), folder)
    for name, rule in RULES.items():
        options = {"class_names": list(NAMES), "effort": "fast", **KEYWORDS[name]}
        data = DATA[name], labels(DATA[name])
        calibration.calibrate(model, data, eps=EPS, out=folder / name, **options)
        report = json.loads((folder / name / "report.json").read_text())
        margin = swept_margins(lambda x, rule=rule: by_definition(rule, logits(x)), X)
        found[name] = Calibrated(folder / name, report, by_definition(rule, logits(X)), margin)
    return found


@pytest.fixture(scope="module")
def embedded(calibrated, tmp_path_factory):
    log = tmp_path_factory.mktemp("review") / "log"
    bundles = [each.bundle for each in calibrated.values()]
    actions = ["--review-log", log, "--on-brittle=fallback", "--fallback=sure"]
    with serving(*bundles, "--http-port", 0, *actions) as server:
        yield server, log


@each_rule
def test_the_report_speaks_of_the_rule(calibrated, name):
    report, x = calibrated[name].report, DATA[name]
    held = by_definition(RULES[name], logits(x)).reshape(len(x), -1)
    assert report["accuracy"] == pytest.approx((held == labels(x)[:, None]).any(1).mean())
    numbers, counts = np.unique(held, return_counts=True)
    expected = {NAMES[n] if n >= 0 else "no class": c for n, c in zip(numbers, counts, strict=True)}
    assert {each["name"]: each["rows"] for each in report["classes"]} == expected
    auroc = {scorer: figures["auroc"] for scorer, figures in report["scorers"].items()}
    assert auroc.pop("logit") > 0.7
    assert min(auroc.values()) > 0.97
    said = "the 3 highest classes" if name == "top" else "probability exceeds 0.6"
    assert said in (calibrated[name].bundle / "report.html").read_text()


@each_rule
def test_a_guard_flags_confirms_and_proves_by_the_rule(calibrated, name):
    own = calibrated[name]
    outputs = ["guard_confirmed", "guard_proven", "guard_example"]
    verdicts = Guard.load(own.bundle).predict(X, outputs=outputs)
    brittle = own.margin <= EPS
    assert verdicts.prediction.tolist() == own.decision.tolist()
    assert verdicts.brittle[brittle].mean() >= 0.9
    assert verdicts.brittle[~brittle].mean() <= 0.1
    assert not verdicts.proven[brittle].any()
    assert (verdicts.proven | verdicts.confirmed).mean() >= 0.95
    changed = differ(own.decision, by_definition(RULES[name], logits(verdicts.example)))
    assert changed.tolist() == verdicts.confirmed.tolist()


@each_rule
def test_score_audit_and_compare_follow_the_rule(guard, calibrated, tmp_path, name):
    own, data = calibrated[name], tmp_path / "x.npy"
    np.save(data, X)
    assert guard("score", own.bundle, data, "-o", tmp_path / "scores.npz")[0] == 0
    scores = np.load(tmp_path / "scores.npz")
    assert scores["prediction"].tolist() == own.decision.tolist()
    rows = own.decision.reshape(len(X), -1)
    assert scores["class"].tolist() == [", ".join(NAMES[row[row >= 0]]) for row in rows]

    brittle = (own.margin <= EPS).sum()
    audit = json.loads(guard("audit", own.bundle, data, "--json")[1])
    assert audit["brittle_rows"] == pytest.approx(brittle, abs=1)
    compared = calibration.compare(own.bundle, own.bundle, X, report=tmp_path / "page.html")
    numbers, counts = np.unique(rows, return_counts=True)
    assert {c.number: c.rows for c in compared.classes} == dict(zip(numbers, counts, strict=True))
    assert compared.changed_rows == 0


def assert_every_client_gets(server, name, expected):
    with Client(server.grpc, name) as client:
        assert client.predict(X).prediction.tolist() == expected.tolist()
    assert infer(server.grpc, X, model=name).as_numpy("guard_prediction").shape == expected.shape
    reply = outputs_of(send(server.http, f"/v2/models/{name}/infer", v2_body(X))[1])
    assert reply["guard_prediction"].tolist() == expected.tolist()
    v1 = send(server.http, f"/v1/models/{name}:predict", {"instances": X.tolist()})[1]
    assert v1["guard_prediction"] == expected.tolist()
    assert_counted(server, name, expected, times=4)
    return reply


def assert_counted(server, name, decision, times):
    for number, label in [*enumerate(NAMES), *[(-1, "no class")] * (name == "sure")]:
        count = server.metric("guard_class_predictions_total", model=name, **{"class": label})
        assert count == times * (decision == number).sum()


@each_rule
def test_the_embedded_server_answers_counts_logs_and_falls_back(calibrated, embedded, name):
    (server, log), expected = embedded, calibrated[name].decision
    reply = assert_every_client_gets(server, name, expected)
    outputs = {each["name"]: each for each in send(server.http, f"/v2/models/{name}")[1]["outputs"]}
    assert outputs["guard_prediction"]["shape"] == [-1, *expected.shape[1:]]
    flagged = reply["guard_brittle"]
    if name == "top":
        assert reply["guard_fallback"].tolist() == flagged.tolist()
    written = {"model": name, "outcome": "written"}
    eventually(lambda: server.metric("guard_review_log_rows_total", **written) == 4 * flagged.sum())
    lines = [
        line for line in map(json.loads, log.read_text().splitlines()) if line["model"] == name
    ]
    assert [line["prediction"] for line in lines] == 4 * expected[flagged].tolist()


def test_a_sidecar_follows_the_rules_and_counts_no_class_for_a_reply_it_cannot_read(calibrated):
    bundles = [each.bundle for each in calibrated.values()]
    with (
        MockUpstream(logits).listening() as upstream,
        serving(*bundles, "--upstream", upstream.address, "--probe-seconds", 1e5) as sidecar,
    ):
        for name, own in calibrated.items():
            upstream.scores = logits
            with Client(sidecar.grpc, name) as client:
                verdicts = client.predict(X)
                assert verdicts.prediction.tolist() == own.decision.tolist()
                assert verdicts.brittle[own.margin <= EPS].mean() >= 0.9
                assert not verdicts.uncovered.any()
                for unreadable in (lambda x: logits(x)[:1], lambda x: logits(x)[:, :4]):
                    upstream.scores = unreadable
                    verdicts = client.predict(X)
                    assert verdicts.prediction.tolist() == np.full_like(own.decision, -1).tolist()
                    assert verdicts.uncovered.all()
            assert_counted(sidecar, name, own.decision, times=1)
