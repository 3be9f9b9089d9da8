"""No version, name, signature or repository call gets a flagged row past an action."""

import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc
import numpy as np
import pytest
from skl2onnx import to_onnx
from sklearn.tree import DecisionTreeClassifier
from tritonclient.grpc import service_pb2 as pb

import calibration
from guard import Guard, GuardError
from guard.bundle.folder import read_bundle
from guard.server.core.actions.fallback_checks import Contract, check_served
from support.bundles import NO_CHECKS, save_bundle
from support.graphs import random_rows, save
from support.rest import PREDICT, REST, MockRestUpstream, send, v2_body
from support.running import eventually, serving
from support.wire import MockUpstream, call, infer, infer_request, stream

pytestmark = pytest.mark.slow

X = random_rows(40, seed=4)
REJECT = "--on-brittle=reject"


@pytest.fixture(scope="module")
def rows(linear):
    """One that is flagged, and one that is not."""
    flagged = Guard.load(linear.bundle).predict(X).brittle
    return X[flagged][:1], X[~flagged][:1]


@pytest.fixture(scope="module")
def both(linear):
    """Like many servers, the upstream ignores versions. It also answers under any other name."""
    upstream = MockUpstream(linear.logits)
    upstream.models = dict.fromkeys(
        ["other", "inner", "outer", "apart"], lambda x: -linear.logits(x)
    )
    upstream.ensembles = {"outer": ["other", "inner"], "inner": ["linear"], "apart": ["other"]}
    with (
        upstream.listening(),
        serving(linear.bundle, *REST, "--upstream", upstream.address, REJECT) as sidecar,
    ):
        yield upstream, sidecar


def outcome(server, request, method="ModelInfer", **options):
    try:
        call(server.grpc, request, method, **options)
    except grpc.RpcError as error:
        return f"{error.code().name}: {error.details()}"
    return "OK"


def outcomes(server, rows, *names, **fields):
    return [outcome(server, infer_request(x, *names, **fields)).partition(":")[0] for x in rows]


def test_each_new_version_waits_for_its_probes_and_many_keep_none_out(both, rows):
    for version in range(70):
        assert outcomes(both[1], rows, model_version=str(version)) == ["FAILED_PRECONDITION", "OK"]


def test_a_request_waits_for_probes_within_its_deadline_and_then_is_rejected(both, rows):
    (upstream, sidecar), go_on = both, threading.Event()
    upstream.before_reply = lambda request, _: request.id == "guard-probe" and go_on.wait(30)
    request = infer_request(rows[1], model_version="slow")
    with ThreadPoolExecutor(1) as pool:
        patient = pool.submit(outcome, sidecar, request, timeout=60)
        assert "uncovered: unprobed_version" in outcome(sidecar, request, timeout=2)
        go_on.set()
        assert patient.result() == "OK"


def test_another_name_for_the_model_is_guarded_and_another_model_passes(both, rows):
    sidecar = both[1]
    for alias in ("LINEAR", "linear ", "linear\0"):
        assert outcomes(sidecar, rows, alias) == ["FAILED_PRECONDITION", "OK"]
    assert send(sidecar.http, "/v2/models/%256cinear/infer", v2_body(rows[0]))[0] == 422
    for other in ("other", "apart"):
        assert outcomes(sidecar, rows, other) == ["OK", "OK"]
    for ensemble in ("inner", "outer"):
        assert "calls 'linear' inside" in outcome(sidecar, infer_request(rows[0], ensemble))


def test_a_stream_carries_no_alias_past_the_guard(both, rows):
    alias, other = (infer_request(rows[0], name) for name in ("Linear", "other"))
    assert "flagged as brittle" in stream(both[1].grpc, [alias])[0].error_message
    with pytest.raises(grpc.RpcError, match="opens with another model"):
        stream(both[1].grpc, [other, alias], pb.ModelInferResponse)


def test_an_output_in_shared_memory_never_reaches_the_upstream(both, rows):
    upstream, sidecar = both
    upstream.calls.clear()
    output = {"name": "y", "parameters": {"shared_memory_region": {"string_param": "mine"}}}
    assert "shared memory" in outcome(sidecar, infer_request(rows[0], outputs=[output]))
    assert upstream.calls == []


def test_no_client_loads_or_unloads_a_model(both):
    for method in ("RepositoryModelLoad", "RepositoryModelUnload"):
        assert outcome(both[1], b"", method).startswith("PERMISSION_DENIED")


def test_under_a_wrong_name_nothing_passes(linear, rows):
    def only_linear(request, context):
        if request.model_name != "linear":
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "unknown model")

    upstream = MockUpstream(linear.logits)
    upstream.before_reply = only_linear
    flags = ["--name=typo", REJECT]
    with (
        upstream.listening(),
        serving(linear.bundle, "--upstream", upstream.address, *flags) as sidecar,
    ):
        refusal = outcome(sidecar, infer_request(rows[1]))
    assert (refusal.startswith("UNAVAILABLE"), "give --name" in refusal) == (True, True)
    assert upstream.calls == []


def test_over_rest_neither_a_signature_nor_a_load_gets_through(linear, rows):
    def sharper(request):
        if request.get("signature_name") == "sharp":
            return 200, {"predictions": (100 * linear.logits(rows[0])).tolist()}
        return None

    upstream = MockRestUpstream(linear.logits)
    upstream.before_reply = sharper
    flags = [*REST, "--upstream-protocol=v1", REJECT, "--fail-open"]
    with (
        upstream.listening(),
        serving(linear.bundle, "--upstream", upstream.address, *flags) as sidecar,
    ):
        body = {"instances": rows[0].tolist(), "signature_name": "sharp"}
        status, document = send(sidecar.http, PREDICT, body)
        assert (status, "reply_mismatch" in document["error"]) == (422, True)
        assert sidecar.metric("guard_calibration_stale") == 0
        status, document = send(sidecar.http, "/v2/repository/models/linear/unload", {})
        assert (status, "--allow-model-control" in document["error"]) == (403, True)


def test_a_fallback_that_is_late_or_stale_fails_the_request(linear, rows, tmp_path):
    (tmp_path / "second").symlink_to(linear.bundle)
    upstream = MockUpstream(linear.logits)
    flags = [
        tmp_path / "second",
        "--on-brittle=fallback",
        "--fallback=second",
        "--probe-seconds=0.1",
    ]
    with (
        upstream.listening(),
        serving(linear.bundle, *flags, "--upstream", upstream.address) as sidecar,
    ):
        assert infer(sidecar.grpc, rows[0]).as_numpy("guard_fallback").all()
        upstream.before_reply = lambda r, _: time.sleep(2 * (r.model_name == "second" and not r.id))
        assert "fallback was late" in outcome(sidecar, infer_request(rows[0]), timeout=1.5)
        upstream.models["second"] = lambda x: linear.logits(x)[:, ::-1]
        eventually(lambda: sidecar.metric("guard_calibration_stale", model="second"))
        assert outcomes(sidecar, rows) == ["UNAVAILABLE", "OK"]


def test_a_fallback_with_other_units_or_classes_is_refused(linear):
    plain = read_bundle(linear.bundle).manifest
    columns = tuple("abcdefghijkl")
    preprocessing = replace(plain.preprocessing, bounds=(0, 1), columns=columns)
    first = replace(plain, preprocessing=preprocessing, class_names=tuple("vwxyz"))
    check_served("first", Contract(first, {}), "second", Contract(plain, {}))
    for cause, changes in {
        "--mean": {"preprocessing": replace(preprocessing, mean=(0.5,))},
        "--std": {"preprocessing": replace(preprocessing, std=(1,) * 11 + (2,))},
        "--bounds": {"preprocessing": replace(preprocessing, bounds=(0, 255))},
        "pixels from 0 to 1": {"preprocessing": replace(preprocessing, white=255)},
        "colours as bgr": {"preprocessing": replace(preprocessing, channels="bgr")},
        "are \\('a'": {"class_names": None, "label_names": tuple("abcde")},
        "its columns": {"preprocessing": replace(preprocessing, columns=columns[::-1])},
        "its classes": {"class_names": tuple("wvxyz")},
        "probabilities, not logits": {"model": replace(plain.model, activation="softmax")},
    }.items():
        with pytest.raises(GuardError, match=cause):
            check_served(
                "first", Contract(first, {}), "second", Contract(replace(first, **changes), {})
            )


def test_a_fallback_whose_labels_name_other_classes_is_refused(tmp_path):
    contracts, x = [], random_rows(200)
    for names in (["deny", "grant"], ["bad", "good"]):
        tree = DecisionTreeClassifier(max_depth=2).fit(x, np.where(x[:, 0] > 0, *names))
        model = save(to_onnx(tree, x[:1], options={"zipmap": False}), tmp_path)
        calibration.calibrate(model, x[:40], eps=0.3, out=tmp_path / names[0], **NO_CHECKS)
        contracts.append(Contract.of(read_bundle(tmp_path / names[0])))
    with pytest.raises(GuardError, match="'label' calls class 0 'bad', not 'deny'"):
        check_served("first", contracts[0], "second", contracts[1])


def test_a_reload_that_changes_the_fallbacks_units_is_refused(linear, tmp_path):
    bundle = read_bundle(linear.bundle)
    save_bundle(bundle, tmp_path / "second")
    flags = [tmp_path / "second", "--on-brittle=fallback", "--fallback=second", "--watch"]
    with serving(linear.bundle, *flags, stderr=subprocess.PIPE) as server:
        other_units = replace(bundle.manifest.preprocessing, mean=(5,))
        save_bundle(bundle, tmp_path / "second", preprocessing=other_units)
        eventually(lambda: server.metric("guard_reloads_total", outcome="refused"))
        server.process.terminate()
        assert b"other units" in server.process.stderr.read()
