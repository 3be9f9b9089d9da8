"""The rules and the dashboard in deploy/, on resnet_2b's real scores."""

import json
import math
import re
import shutil
import time
from dataclasses import replace

import numpy as np
import pytest
import yaml
from prometheus_client import CollectorRegistry

from calibration.stats.threshold import guaranteed_threshold
from guard import Client, Guard, Verdicts
from guard.bundle.folder import read_bundle
from guard.bundle.held_out import Baseline
from guard.metrics import Calibrated, Metrics
from support.measuring import attack, images
from support.outside import RESNET, ROOT, program, shared
from support.running import eventually, fetch, serving, succeed
from support.watching import CONFIG, evaluate_rules, exporting, watching

pytestmark = pytest.mark.slow

EPS = 2 / 255
WINDOW = 2000
RATE_SERIES = ("guard_predictions", "guard_brittle", "guard_expected", "guard_calibration_rows")


@pytest.fixture(scope="module")
def traffic(resnet_folder):
    """Tensors that calibration never saw: clean, and attacked in two ways."""
    guard, rows = Guard.load(resnet_folder / "resnet"), images("cifar10", slice(4000, None))
    found = attack(shared("models/resnet_2b.onnx"), rows[:1500], effort="fast", **RESNET)
    clean = rows[:1500].transpose(0, 3, 1, 2) / 255
    to_eps = (EPS / found["margin"])[:, None, None, None]
    return {
        "clean": guard.prepare(rows),
        "to the boundary": guard.prepare(found["example"]),
        # Most of these rows keep their class, so this is far harder to see.
        "by eps": guard.prepare(np.clip(clean + (found["example"] - clean) * to_eps, 0, 1)),
    }


def test_promtool_accepts_the_configuration_and_passes_the_rules_own_tests(tmp_path):
    promtool = program("promtool")
    succeed(promtool, "check", "rules", "--lint-fatal", CONFIG / "rules.yml")
    succeed(promtool, "check", "config", CONFIG / "prometheus.yml")

    # A file has one step for all its cases. Those that span days are far quicker at their own.
    head, *cases = re.split(r"(?m)^(?=  - name:)", (CONFIG / "rules.test.yml").read_text())
    shutil.copy(CONFIG / "rules.yml", tmp_path)
    assert cases
    for case in cases:
        step = re.search(r"(?m)^    (interval: \w+)", case)[1]
        (tmp_path / "case.yml").write_text(re.sub(r"interval: \w+", step, head) + case)
        assert "SUCCESS" in succeed(promtool, "test", "rules", tmp_path / "case.yml")


def test_each_alert_has_a_test_and_a_runbook_entry():
    (group,) = yaml.safe_load((CONFIG / "rules.yml").read_text())["groups"]
    alerts = [rule["alert"] for rule in group["rules"] if "alert" in rule]
    entries = re.findall(r"^### (Guard\w+)", (ROOT / "docs/operating.md").read_text(), re.MULTILINE)
    assert sorted(entries) == sorted(alerts)
    assert set(re.findall(r"Guard\w+", (CONFIG / "rules.test.yml").read_text())) == set(alerts)


def test_one_value_makes_each_runbook_url_from_the_first_evaluation(tmp_path):
    page, text = "https://wiki.test/ml/guard?view=1&lang=en", (CONFIG / "rules.yml").read_text()
    text, edits = re.subn(r"https://[^\"]+", page, text)
    assert edits == 1
    rules, cases = yaml.safe_load(text), []
    for rule in (rule for rule in rules["groups"][0]["rules"] if "alert" in rule):
        del rule["annotations"]["summary"]
        rule |= {"expr": "vector(1)", "for": "0s", "labels": {}}
        expected = {"exp_annotations": {"runbook_url": f"{page}#{rule['alert'].lower()}"}}
        cases.append({"alertname": rule["alert"], "eval_time": "0s", "exp_alerts": [expected]})
    (tmp_path / "rules.yml").write_text(json.dumps(rules))
    test = {"rule_files": ["rules.yml"], "tests": [{"interval": "1m", "alert_rule_test": cases}]}
    (tmp_path / "test.yml").write_text(json.dumps(test))
    assert cases
    assert "SUCCESS" in succeed(program("promtool"), "test", "rules", tmp_path / "test.yml")


@pytest.mark.parametrize(
    ("kind", "windows", "least", "most"),
    [("clean", 1000, 0, 0.009), ("to the boundary", 300, 0.99, 1), ("by eps", 200, 0.05, 1)],
)
def test_simulated_windows_raise_few_false_alarms_and_catch_attacks(
    resnet_folder, traffic, tmp_path, kind, windows, least, most
):
    """Each window has a calibration sample and a threshold of its own, so both errors count."""
    guard, rng = Guard.load(resnet_folder / "resnet"), np.random.default_rng(0)
    manifest = read_bundle(resnet_folder / "resnet").manifest
    truth = np.load(shared("truth/resnet_2b_linf.npz"))
    clean = guard.predict(traffic["clean"][truth["rows"] - 4000]).margin
    other = guard.predict(traffic[kind]).margin

    def fill(model):
        held_out = rng.integers(len(clean), size=manifest.guarantee.rows)
        score, brittle = clean[held_out], truth["margin"][held_out] <= EPS
        threshold = guaranteed_threshold(score[brittle], 0.95, 0.95)
        drawn = replace(manifest, expected_brittle_ratio=np.mean(score <= threshold))
        model.describe(Calibrated.of("id", drawn, Baseline(score)), bool)
        live = np.append(rng.choice(clean, WINDOW * 4 // 5), rng.choice(other, WINDOW // 5))
        verdicts = Verdicts(
            np.zeros(WINDOW, int), live <= threshold, live, live, live, {}, live < 0
        )
        model.count_rows(verdicts, EPS)

    share = sum(alarms_in_fifty(fill, tmp_path) for _ in range(windows // 50)) / windows
    print(f"{kind}: {share:.1%} of {windows} windows raised an alert")
    assert least <= share <= most


def test_an_attack_on_two_replicas_reaches_the_webhook(guard, resnet_folder, traffic, tmp_path):
    bundle, capture = resnet_folder / "resnet", tmp_path / "capture"
    with (
        serving(bundle, "--capture", capture) as first,
        serving(bundle, "--capture", capture) as second,
        watching([first.metrics, second.metrics], tmp_path) as watchers,
    ):

        def send(rows):
            for server, share in zip((first, second), np.array_split(rows, 2), strict=True):
                with Client(server.grpc) as client:
                    for batch in np.array_split(share, 30):
                        client.predict(batch)

        send(traffic["clean"][1500:4500])
        eventually(lambda: first.metric("guard_capture_rows") > 1000)
        flags = ["--prove", 2, "--metrics-file", capture / "audit.prom"]
        code, out, _ = guard("audit", bundle, capture, "--limit", 600, *flags)
        assert (code, "Passed" in out) == (0, True)
        eventually(lambda: len(watchers.query("guard_audit_failed == 0")) == 2)
        time.sleep(2)  # Several evaluations, in which an alert would show.
        assert watchers.query("model:guard_brittle:ratio < model:guard_brittle:ratio_upper")
        assert watchers.query("last_over_time(ALERTS[1h])") == watchers.received == []

        send(np.concatenate([traffic["clean"][4500:], traffic["to the boundary"][:375]]))
        expected = {("GuardBrittleRateHigh", "resnet"), ("GuardMarginShift", "resnet")}
        eventually(lambda: expected == alerts_of(watchers))
        for alert in watchers.received:
            entry = alert["labels"]["alertname"].lower()
            assert re.fullmatch(rf"https://\S+#{entry}", alert["annotations"]["runbook_url"])

        exported = fetch(f"http://{first.metrics}/metrics")
        succeed(program("promtool"), "check", "metrics", input=exported)
        assert metrics_in_use() <= set(re.findall(r"(?m)^guard_\w+", exported))
        for query in dashboard_queries():
            values = [value for _, value in watchers.query(query)]
            assert values, query
            assert all(map(math.isfinite, values)), query
            assert "vector(0)" not in query or values[0] > 0, query

        send(images("cifar10", slice(300)).transpose(0, 3, 1, 2).astype(np.float32))
        eventually(lambda: ("GuardUncoveredRows", "resnet") in alerts_of(watchers))

        for server in (first, second):
            server.process.kill()
        eventually(lambda: ("GuardDown", "resnet") in alerts_of(watchers))


def test_a_scrape_between_two_rules_moves_no_share(linear, tmp_path):
    """Each scrape finds the held-out rows once more, so the shares are exactly those expected."""
    score = np.linspace(0, 4 * linear.eps, 600)
    batch = Verdicts(np.zeros(600, int), score <= linear.eps, score, score, score, {}, score < 0)

    class Steady(Metrics):
        def collect(self):
            self.models["m"].count_rows(batch, linear.eps)
            time.sleep(0.01)  # Its samples bear the time at which the scrape began.
            return super().collect()

    metrics, registry = Steady(["m"]), CollectorRegistry()
    manifest = replace(read_bundle(linear.bundle).manifest, expected_brittle_ratio=0.25)
    metrics.models["m"].describe(Calibrated.of("id", manifest, Baseline(score)), bool)
    registry.register(metrics)
    with exporting(registry) as target, watching([target], tmp_path, "31ms", "47ms") as watchers:
        distance, ratio = (
            f'model:guard_{name}{{window="15m"}}[1h]'
            for name in ("margin_shift:distance", "brittle:ratio")
        )
        eventually(lambda: watchers.query(f"count_over_time({distance}) >= 60"), 120)
        for query, expected in [
            (f"max_over_time({distance})", 0),
            (f"max_over_time({ratio})", 0.25),
            (f"min_over_time({ratio})", 0.25),
        ]:
            assert [value for _, value in watchers.query(query)] == [pytest.approx(expected)]


def alarms_in_fifty(fill, folder):
    """By the real rules, with each window as a model. promtool takes few more at once."""
    names = [f"window-{number}" for number in range(50)]
    metrics, registry, series = Metrics(names), CollectorRegistry(), {}
    registry.register(metrics)
    for name in names:
        fill(metrics.models[name])
    for name, labels, value, *_ in (s for family in registry.collect() for s in family.samples):
        if name.startswith(RATE_SERIES) or "margin_eps" in name:
            pairs = ", ".join(f'{key}="{text}"' for key, text in labels.items())
            grows = not name.startswith(("guard_expected", "guard_calibration"))
            series[f"{name}{{{pairs}}}"] = [0 if grows else value, *[value] * 3]
    alarms = 'count(count by (model) (ALERTS{alertstate="firing"})) or vector(0)'
    return evaluate_rules(series, alarms, 3, folder)


def alerts_of(watchers):
    return {(a["labels"]["alertname"], a["labels"].get("model")) for a in watchers.received}


def metrics_in_use():
    """The guard's own series that the rules and the dashboard read. Recorded ones have colons."""
    (group,) = yaml.safe_load((CONFIG / "rules.yml").read_text())["groups"]
    queries = " ".join([*(rule["expr"] for rule in group["rules"]), *dashboard_queries()])
    names = set(re.findall(r"(?<![\w:])guard_\w+", queries))
    assert names
    return names


def dashboard_queries():
    dashboard = json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())
    queries = [t["expr"] for panel in dashboard["panels"] for t in panel.get("targets", [])]
    for variable in dashboard["templating"]["list"][1:]:
        queries.append(re.fullmatch(r"label_values\((.+), \w+\)", variable["query"])[1])
    values = {"namespace": ".*", "model": "resnet", "__rate_interval": "5m"}
    return [re.sub(r"\$(\w+)", lambda found: values[found[1]], query) for query in queries]
