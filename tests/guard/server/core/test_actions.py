"""--on-brittle and --review-log, on every transport, embedded and as a sidecar."""

import json
import subprocess
import time
from contextlib import contextmanager

import grpc
import numpy as np
import pytest
from tritonclient.grpc import InferResult

import calibration
from guard import Guard
from support.bundles import PLAIN
from support.graphs import linear_model, random_rows, save
from support.rest import INFER, PREDICT, REST, outputs_of, send, v2_body
from support.running import FREE_PORTS, GUARD, eventually, run, serving
from support.wire import MockUpstream, call, infer, infer_request, stream

pytestmark = pytest.mark.slow

X = random_rows(40, seed=4)
TINY_EPS = {"guard_eps": {"double_param": 0.03}}


@pytest.fixture(scope="module")
def flagged(linear):
    return Guard.load(linear.bundle).predict(X).brittle


@pytest.fixture(scope="module")
def second(linear, tmp_path_factory):
    """A bundle with the same tensors, whose logits are 100 higher."""
    folder = tmp_path_factory.mktemp("second")
    model = save(linear_model(linear.weight, linear.bias + 100), folder)
    calibration.calibrate(model, random_rows(300), eps=0.1, out=folder / "second", **PLAIN)
    return folder / "second"


@contextmanager
def in_front(linear, *flags, **options):
    upstream = MockUpstream(linear.logits)
    upstream.models["second"] = lambda x: linear.logits(x) + 100
    with (
        upstream.listening(),
        serving(linear.bundle, *REST, "--upstream", upstream.address, *flags, **options) as sidecar,
    ):
        yield upstream, sidecar


def test_reject_names_the_rows_on_every_transport_and_counts_them(linear, flagged):
    rows = str(np.flatnonzero(flagged).tolist())
    with serving(linear.bundle, *REST, "--on-brittle", "reject") as server:
        with pytest.raises(grpc.RpcError) as refusal:  # No other eps gets around it.
            infer(server.grpc, X, parameters=TINY_EPS, outputs=["y"])
        assert (refusal.value.code().name, rows in refusal.value.details()) == (
            "FAILED_PRECONDITION",
            True,
        )
        for path, body in ((INFER, v2_body(X)), (PREDICT, {"instances": X.tolist()})):
            status, document = send(server.http, path, body)
            assert (status, rows in document["error"]) == (422, True)
        refused, answered = stream(server.grpc, [infer_request(X), infer_request(X[~flagged])])
        assert refused.error_message.startswith(f"FAILED_PRECONDITION: rows {rows}")
        assert not InferResult(answered.infer_response).as_numpy("guard_brittle").any()
        assert server.metric("guard_rejected_requests_total") == 4
        assert server.metric("guard_brittle_predictions_total") == 4 * flagged.sum()


@pytest.mark.parametrize("fail_open", [False, True])
def test_a_stale_models_rows_are_rejected_unless_it_fails_open(linear, flagged, fail_open):
    flags = ["--on-brittle=reject", "--probe-seconds=0.05", *["--fail-open"] * fail_open]
    safe = X[~flagged]
    with in_front(linear, *flags) as (upstream, sidecar):
        assert send(sidecar.http, INFER, v2_body(safe * np.nan))[0] == 422
        upstream.scores = lambda x: 2 * linear.logits(x)
        eventually(lambda: sidecar.metric("guard_calibration_stale"))
        status, document = send(sidecar.http, INFER, v2_body(safe))
    if fail_open:
        assert (status, outputs_of(document)["guard_brittle"].all()) == (200, True)
    else:
        assert (status, "uncovered: stale_model" in document["error"]) == (422, True)


def assert_falls_back(server, linear, flagged):
    expected = linear.logits(X) + 100 * flagged[:, None]
    over_grpc = infer(server.grpc, X)
    names = ("y", "guard_fallback", "guard_brittle")
    on_a_stream = InferResult(stream(server.grpc, [infer_request(X)])[0].infer_response)
    v2 = outputs_of(send(server.http, INFER, v2_body(X))[1])
    for y, fallback, brittle in (
        map(over_grpc.as_numpy, names),
        map(on_a_stream.as_numpy, names),
        map(v2.get, names),
    ):
        np.testing.assert_allclose(y, expected, atol=1e-4)
        assert fallback.tolist() == brittle.tolist() == flagged.tolist()
    v1 = send(server.http, PREDICT, {"instances": X.tolist()})[1]
    assert v1["guard_fallback"] == flagged.tolist()
    one = infer(server.grpc, X[flagged][:1], outputs=["y"], parameters=TINY_EPS)
    np.testing.assert_allclose(one.as_numpy("y"), expected[flagged][:1], atol=1e-4)
    answered = server.metric("guard_fallback_rows_total", model="linear", outcome="answered")
    assert answered == 4 * flagged.sum() + 1
    assert "guard_fallback" in str(send(server.http, "/v2/models/linear")[1]["outputs"])


def test_a_served_fallback_answers_the_flagged_rows_and_itself_only_flags(linear, second, flagged):
    with serving(
        linear.bundle, second, *REST, "--on-brittle=fallback", "--fallback=second"
    ) as server:
        assert_falls_back(server, linear, flagged)
        assert server.metric("guard_predictions_total", model="second") == 0
        direct = infer(server.grpc, X, model="second")
        assert direct.as_numpy("guard_brittle").any()
        assert direct.as_numpy("guard_fallback") is None


def test_failing_open_a_fallback_that_fails_or_is_late_leaves_the_flagged_answer(linear, flagged):
    def failing(request, context):
        if request.model_name == "second":
            context.abort(grpc.StatusCode.INTERNAL, "broken")

    flags = ["--on-brittle=fallback", "--fallback=second", "--fail-open"]
    with in_front(linear, *flags) as (upstream, sidecar):
        assert_falls_back(sidecar, linear, flagged)
        upstream.models["second"] = lambda x: x  # Other tensors, after a change of the upstream.
        for outcome, count, trouble in [
            ("failed", 1, lambda *_: None),
            ("failed", 2, failing),
            ("late", 1, lambda request, _: time.sleep(4 * (request.model_name == "second"))),
        ]:
            upstream.before_reply = trouble
            reply = InferResult(call(sidecar.grpc, infer_request(X), timeout=2))
            np.testing.assert_array_equal(reply.as_numpy("y"), linear.logits(X))
            assert reply.as_numpy("guard_brittle").tolist() == flagged.tolist()
            assert not reply.as_numpy("guard_fallback").any()
            assert (
                sidecar.metric("guard_fallback_rows_total", outcome=outcome)
                == count * flagged.sum()
            )


def test_a_fallback_that_cannot_work_is_refused_at_the_start(linear, cascade, tmp_path):
    upstream = MockUpstream(linear.logits)
    upstream.models["wide"] = lambda x: x
    fallback = "--on-brittle=fallback"
    with upstream.listening():
        for arguments, cause in [
            ([cascade, fallback, "--fallback=cascade"], "has no output 'y' of FP32 ['N', 5]"),
            (
                ["--upstream", upstream.address, fallback, "--fallback=wide"],
                "no output 'y' of 'FP32' [1, 5]",
            ),
            ([fallback, "--fallback=absent"], "serve its bundle too"),
            ([fallback, "--fallback=linear"], "the only model"),
            ([fallback], "give --fallback NAME"),
            (["--fallback=second"], "give --on-brittle fallback"),
            (["--review-log", tmp_path / "no/log"], "a folder that exists"),
        ]:
            result = run(*GUARD, "serve", linear.bundle, *arguments, *FREE_PORTS)
            assert (result.returncode, cause in result.stderr) == (2, True), result.stderr


def test_the_review_log_has_each_flagged_row_as_text_and_no_input(linear, flagged, tmp_path):
    path, identity = tmp_path / "review.jsonl", 'a"}\n{"forged": "\x1b[0m\u2028é'
    rows = np.flatnonzero(flagged).tolist()
    with serving(linear.bundle, *REST, "--review-log", path, "--on-brittle=reject") as server:
        assert send(server.http, INFER, v2_body(X, id=identity))[0] == 422
        eventually(
            lambda: server.metric("guard_review_log_rows_total", outcome="written") == len(rows)
        )
        rotated = path.rename(tmp_path / "old")
        stream(server.grpc, [infer_request(X[~flagged]), infer_request(X, id="last")])
    assert rotated.read_text().isascii()
    lines = list(map(json.loads, rotated.read_text().splitlines()))
    assert [(line["id"], line["row"]) for line in lines] == [(identity, row) for row in rows]
    verdicts = Guard.load(linear.bundle).predict(X)
    assert [line["prediction"] for line in lines] == verdicts.prediction[rows].tolist()
    assert [line["margin"] for line in lines] == pytest.approx(verdicts.margin[rows], abs=1e-5)
    assert not any(isinstance(value, list | dict) for line in lines for value in line.values())
    assert [json.loads(line)["id"] for line in path.read_text().splitlines()] == ["last"] * len(
        rows
    )


def test_a_full_disk_under_the_log_fails_no_request(linear, flagged):
    with serving(linear.bundle, "--review-log", "/dev/full", stderr=subprocess.PIPE) as server:
        for count in (1, 2):
            assert infer(server.grpc, X).as_numpy("guard_brittle").tolist() == flagged.tolist()
            lost = count * flagged.sum()
            eventually(
                lambda n=lost: server.metric("guard_review_log_rows_total", outcome="failed") == n
            )
        server.process.terminate()
        assert server.process.stderr.read().count(b"No space left") == 1
