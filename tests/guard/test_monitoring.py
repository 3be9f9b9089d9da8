"""A `Guard` in the user's own process exports the server's metrics, and keeps a capture."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from guard import Client, Guard, GuardError
from guard.bundle.folder import read_bundle
from support.bundles import save_bundle
from support.graphs import random_rows
from support.outside import program
from support.running import fetch, serving, succeed

X = random_rows(200, seed=5)


def samples(text):
    return {
        (sample.name, *sorted(sample.labels.items())): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.labels["model"] == "linear" and "duration_seconds_" not in sample.name
    }


def test_its_metrics_are_the_servers(linear):
    registry = CollectorRegistry()
    with serving(linear.bundle) as server, Client(server.grpc) as client:
        for model in (client, Guard.load(linear.bundle, registry=registry)):
            model.predict(X[:150])
            model.predict(X[150:], eps=0.2)
            with pytest.raises(GuardError):
                model.predict(X * np.nan)
        theirs = samples(fetch(f"http://{server.metrics}/metrics"))
    assert samples(generate_latest(registry).decode()) == pytest.approx(theirs, rel=1e-5)
    assert theirs["guard_predictions_total", ("model", "linear")] == 200


def test_guards_share_a_registry_and_threads_lose_no_count(linear, tmp_path):
    registry = CollectorRegistry()
    first, second = (
        Guard.load(linear.bundle, registry=registry, name=name, capture=tmp_path) for name in "ab"
    )
    with first, second, ThreadPoolExecutor(8) as pool:
        list(pool.map(first.predict, X[:, None]))
        assert (
            registry.get_sample_value("guard_requests_total", {"model": "a", "code": "OK"}) == 200
        )
        assert registry.get_sample_value("guard_predictions_total", {"model": "b"}) == 0
        succeed(program("promtool"), "check", "metrics", input=generate_latest(registry).decode())
        with Guard.load(linear.bundle, registry=registry, name="a"):
            first.close()
            assert registry.get_sample_value("guard_predictions_total", {"model": "a"}) == 0
    assert generate_latest(registry) == b""


def test_its_capture_is_audited(guard, linear, tmp_path):
    with Guard.load(linear.bundle, capture=tmp_path / "kept") as model:
        flagged = model.predict(X).brittle.sum()
    audit = json.loads(guard("audit", linear.bundle, tmp_path / "kept", "--json")[1])
    assert (audit["model"], audit["rows"], audit["flagged_rows"]) == ("linear", 200, flagged)


def test_a_model_that_fails_its_probes_is_uncovered(linear, tmp_path, caplog):
    bundle = read_bundle(linear.bundle)
    probes = bundle.arrays("probes.npz")
    save_bundle(bundle, tmp_path / "b", probes | {"logits": probes["logits"] + 1})
    assert Guard.load(tmp_path / "b").predict(X).uncovered.all()
    assert "stale" in caplog.text


def test_a_capture_that_cannot_be_written_stops_the_load(linear):
    with pytest.raises(GuardError, match="cannot capture into /sys/rows"):
        Guard.load(linear.bundle, capture="/sys/rows")  # Not even root may write there.
