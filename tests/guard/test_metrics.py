import json
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import tritonclient.grpc as triton
from prometheus_client import CollectorRegistry
from tritonclient.utils import InferenceServerException

from guard import Guard, Verdicts
from guard.bundle.folder import read_bundle
from guard.bundle.held_out import Baseline, parse_baseline, read_held_out
from guard.metrics import Calibrated, Metrics
from support.graphs import random_rows, relu_model, run_onnx
from support.running import fetch, serving, triton_input
from support.wire import MockUpstream


def test_series_start_at_zero_and_count_what_was_sent(linear):
    x = random_rows(200, seed=5)
    verdicts = Guard.load(linear.bundle).predict(x)
    report = json.loads((linear.bundle / "report.json").read_text())
    with serving(linear.bundle) as server, triton.InferenceServerClient(server.grpc) as client:

        def counts():
            return [
                server.metric("guard_predictions_total", model="linear"),
                server.metric("guard_brittle_predictions_total", model="linear"),
                server.metric("guard_margin_eps_bucket", model="linear", le="2.0"),
                server.metric("guard_request_duration_seconds_count", model="linear"),
                server.metric("guard_requests_total", model="linear", code="OK"),
                server.metric("guard_requests_total", model="linear", code="INVALID_ARGUMENT"),
                server.metric("guard_requests_total", model="(unknown)", code="NOT_FOUND"),
            ]

        assert counts() == [0] * 7
        assert server.metric("guard_expected_brittle_ratio") == report["flagged_ratio"]
        assert server.metric("guard_calibration_info", calibration_id=report["calibration_id"]) == 1

        only_logits = [triton.InferRequestedOutput("y")]
        for batch in np.split(x, 4):
            client.infer("linear", [triton_input("x", batch)], outputs=only_logits)
        for model, name in [("linear", "wrong"), ("made-up", "x")]:
            with pytest.raises(InferenceServerException):
                client.infer(model, [triton_input(name, x)])

        within_two_eps = np.sum(verdicts.margin <= 2 * linear.eps)
        assert counts() == [200, verdicts.brittle.sum(), within_two_eps, 5, 4, 1, 1]
        for number in range(5):
            chosen, label = verdicts.prediction == number, {"class": str(number)}
            assert server.metric("guard_class_predictions_total", **label) == chosen.sum()
            flagged = server.metric("guard_class_brittle_predictions_total", **label)
            assert flagged == verdicts.brittle[chosen].sum()
        assert "made-up" not in fetch(f"http://{server.metrics}/metrics")


def test_a_scrape_sees_a_batch_whole_or_not_at_all(linear):
    metrics, ones = Metrics(["m"]), np.ones(50_000)
    model, batch = (
        metrics.models["m"],
        Verdicts(ones.astype(int), ones > 0, ones, ones, ones, {}, ones < 0),
    )
    model.describe(Calibrated.of("id", read_bundle(linear.bundle).manifest, Baseline(None)), bool)
    names = ("predictions_total", "margin_eps_count")
    with ThreadPoolExecutor(1) as pool:
        counting = pool.submit(lambda: [model.count_rows(batch, 1) for _ in range(20)])
        while True:
            was_done, totals = counting.done(), Counter()
            for sample in (sample for family in metrics.collect() for sample in family.samples):
                if sample.name.endswith(names) and not re.search(
                    "calibration|uncovered|undecided", sample.name
                ):
                    totals[sample.name] += sample.value
            assert len(set(totals.values())) == 1, totals
            if was_done:
                break
    assert list(totals.values()) == [1_000_000] * 5


def test_the_baseline_is_that_of_the_scorer_in_use(cascade):
    held_out, manifest = np.load(cascade / "held_out.npz"), read_bundle(cascade).manifest
    with MockUpstream(partial(run_onnx, relu_model())).listening() as upstream:
        for flags, variant, column in [
            ([], manifest, "score"),
            (["--upstream", upstream.address], manifest.logits_only, "logits_only_score"),
        ]:
            with serving(cascade, *flags) as server:
                assert server.metric("guard_eps") == 0.3
                assert server.metric("guard_threshold") == variant.threshold
                assert server.metric("guard_calibration_rows") == len(held_out["row"])
                within_eps = server.metric("guard_calibration_margin_eps_bucket", le="1.0")
                assert within_eps == np.sum(held_out[column] <= 0.3)


@pytest.mark.parametrize("fault", ["gone", "cut", "another's"])
def test_a_bundle_without_its_own_held_out_scores_has_no_baseline(linear, tmp_path, fault):
    manifest, path = read_bundle(linear.bundle).manifest, tmp_path / "held_out.npz"
    assert parse_baseline(read_held_out(linear.bundle), manifest, False).score is not None
    if fault == "cut":
        path.write_bytes((linear.bundle / path.name).read_bytes()[:300])
    elif fault == "another's":
        np.savez(path, score=2 * np.load(linear.bundle / path.name)["score"])
    assert parse_baseline(read_held_out(tmp_path), manifest, False).score is None


def test_past_fifty_classes_the_rare_ones_share_a_series(linear):
    manifest, metrics, registry = (
        read_bundle(linear.bundle).manifest,
        Metrics(["m"]),
        CollectorRegistry(),
    )
    registry.register(metrics)
    many = replace(manifest, model=replace(manifest.model, classes=1000))
    metrics.models["m"].describe(Calibrated.of("id", many, Baseline(None, np.array([777]))), bool)
    classes, ones = np.arange(1000), np.ones(1000)
    metrics.models["m"].count_rows(
        Verdicts(classes, classes >= 700, ones, ones, ones, {}, ones < 0), 1
    )
    flagged = {
        sample.labels["class"]: sample.value
        for family in registry.collect()
        for sample in family.samples
        if sample.name == "guard_class_brittle_predictions_total"
    }
    assert flagged == dict.fromkeys(map(str, range(49)), 0) | {"777": 1, "other": 299}
