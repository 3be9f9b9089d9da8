import json
import subprocess
import time
from urllib.parse import quote

import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from guard import Client, Guard
from support.graphs import random_rows
from support.outside import program
from support.running import fetch, free_port, serving, triton_input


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
        assert "made-up" not in fetch(f"http://{server.metrics}/metrics")


def test_a_real_prometheus_computes_the_detection_rate(linear, tmp_path):
    prometheus = program("prometheus")
    address = f"127.0.0.1:{free_port()}"
    query = quote("guard_brittle_predictions_total / guard_predictions_total")

    with serving(linear.bundle) as server, Client(server.grpc) as client:
        rate = client.predict(random_rows(200)).brittle.mean()
        job = {"job_name": "guard", "static_configs": [{"targets": [server.metrics]}]}
        config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}
        (tmp_path / "prometheus.yml").write_text(json.dumps(config))
        with subprocess.Popen(
            [prometheus, f"--web.listen-address={address}"], cwd=tmp_path
        ) as watcher:
            try:
                series = first_answer(f"http://{address}/api/v1/query?query={query}")
            finally:
                watcher.terminate()

    assert [(s["metric"]["model"], float(s["value"][1])) for s in series] == [("linear", rate)]


def first_answer(url):
    for _ in range(240):
        try:
            if series := json.loads(fetch(url))["data"]["result"]:
                return series
        except OSError:
            pass  # Still starting.
        time.sleep(0.25)
    return []
