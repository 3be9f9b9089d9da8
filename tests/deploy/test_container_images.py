"""The Dockerfile's targets, built on a local Debian base and run by their own configuration."""

import json
import shutil
import signal
from itertools import compress

import numpy as np
import pytest
import torch

from guard import Client, Guard
from support.graphs import random_rows
from support.images import building
from support.photos import instances, odd_files
from support.rest import INFER, PREDICT, outputs_of, send, v2_body
from support.running import Server, eventually, free_port, succeed
from support.wire import infer

pytestmark = pytest.mark.install

USER = 10001
X = random_rows(40, seed=4)


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    with building(tmp_path_factory.mktemp("images")) as made:
        yield made


@pytest.fixture(scope="module")
def serve_image(builder):
    return builder.build()  # It is the default target.


@pytest.fixture(scope="module")
def calibrate_image(builder):
    return builder.build("--target", "calibrate")


@pytest.fixture
def on_loopback():
    ports = {"GUARD_PORT": 0, "GUARD_HTTP_PORT": 0, "GUARD_METRICS_PORT": free_port()}
    return {"GUARD_HOST": "127.0.0.1", "GUARD_NAME": "linear", "GUARD_JSON": 1, **ports}


def volumes_of(image, folder, *paths):
    """Each takes the content, owner and mode of the image's folder, as a new volume does."""
    succeed("cp", "-a", *(image.root / path for path in paths), folder)
    return {f"/{path}": folder / path for path in paths}


def stop(image, first):
    first.send_signal(signal.Signals[image.config.get("StopSignal") or "SIGTERM"])


def test_the_serving_image_holds_no_torch_and_listens_on_the_ports_that_it_exposes(serve_image):
    installed = {path.name for path in serve_image.root.glob("opt/guard/lib/*/site-packages/*")}
    assert {"guard", "onnxruntime"} <= installed
    assert not installed & {"torch", "onnx", "pandas"}
    assert "GUARD_HOST=0.0.0.0" in serve_image.config["Env"]
    assert set(serve_image.config["ExposedPorts"]) == {"8000/tcp", "8001/tcp", "8002/tcp"}


def test_the_serving_image_answers_as_its_user_is_healthy_and_drains(
    serve_image, linear, on_loopback, tmp_path
):
    volumes = volumes_of(serve_image, tmp_path, "capture", "review")
    volumes["/bundles/model"] = shutil.copytree(linear.bundle, tmp_path / "model")
    env = on_loopback | {"GUARD_CAPTURE": "/capture", "GUARD_REVIEW_LOG": "/review/flagged.jsonl"}
    env["GUARD_DRAIN_SECONDS"] = 3
    expected = Guard.load(linear.bundle).predict(X).brittle.tolist()
    assert 0 < sum(expected) < len(X)

    assert not serve_image.is_healthy(env)
    with serve_image.started(env=env, volumes=volumes) as (sandbox, first):
        server = Server(sandbox, **json.loads(sandbox.stdout.readline()))
        assert {*first.uids(), *first.gids()} == {USER}
        assert serve_image.is_healthy(env)

        reply = infer(server.grpc, X)
        np.testing.assert_allclose(reply.as_numpy("y"), linear.logits(X), atol=1e-5)
        assert reply.as_numpy("guard_brittle").tolist() == expected
        v2 = outputs_of(send(server.http, INFER, v2_body(X))[1])
        v1 = send(server.http, PREDICT, {"instances": X.tolist()})[1]
        assert v2["guard_brittle"].tolist() == v1["guard_brittle"] == expected
        eventually(lambda: server.metric("guard_capture_rows") > 0)

        stop(serve_image, first)
        eventually(lambda: server.http_status("/readyz") == 503)
        assert infer(server.grpc, X).as_numpy("guard_brittle").tolist() == expected
        assert not serve_image.is_healthy(env)
        assert sandbox.wait(30) == 0
    assert len((tmp_path / "review/flagged.jsonl").read_text().splitlines()) == 4 * sum(expected)


def test_the_serving_image_decodes_images_and_keeps_the_flagged(
    serve_image, pictures, on_loopback, tmp_path
):
    volumes = volumes_of(serve_image, tmp_path, "review")
    volumes["/bundles/model"] = shutil.copytree(pictures.bundle, tmp_path / "model")
    files = [*odd_files().values(), *(path.read_bytes() for path in pictures.photos[:30])]
    env = on_loopback | {"GUARD_REVIEW_INPUTS": "/review"}
    with serve_image.started(env=env, volumes=volumes) as (sandbox, first):
        server = Server(sandbox, **json.loads(sandbox.stdout.readline()))
        reply = send(server.http, PREDICT, instances(files))[1]
        stop(serve_image, first)
        assert sandbox.wait(30) == 0
    np.testing.assert_allclose(reply["predictions"], pictures.logits_of(files), atol=1e-4)
    kept = {path.read_bytes() for path in tmp_path.glob("review/**/*.jpg")}
    assert kept >= set(compress(files[-30:], reply["guard_brittle"][-30:])) != set()


@pytest.mark.release
def test_the_calibration_image_makes_and_audits_a_bundle_that_the_other_serves(
    calibrate_image, serve_image, linear, on_loopback, tmp_path
):
    volumes = volumes_of(calibrate_image, tmp_path, "work", "capture", "tmp")
    work = volumes["/work"]
    shutil.copy(linear.data, work)
    module = torch.nn.Linear(*linear.weight.shape).eval()
    module.weight.data = torch.tensor(linear.weight).T.contiguous()
    module.bias.data = torch.tensor(linear.bias)
    torch.export.save(torch.export.export(module.float(), (torch.tensor(X),)), work / "model.pt2")

    def guard(*arguments):
        return succeed(*calibrate_image.command(*arguments, volumes=volumes))

    assert "calibrate" in guard()
    guard("calibrate", "model.pt2", "data.npz", "--trust-model", "--eps", linear.eps, "-o", "made")
    assert {path.stat().st_uid for path in (work / "made").iterdir()} == {USER}
    assert (work / "made/report.html").stat().st_size > 0
    guard("audit", "made", "data.npz", "--limit", 300, "--metrics-file", "/capture/audit.prom")
    assert "guard_audit_recall_ratio" in (tmp_path / "capture/audit.prom").read_text()

    x = random_rows(2000, seed=5)
    logits = linear.logits(x)
    best = logits.argmax(1)
    slopes = np.abs(linear.weight.T[best][:, None] - linear.weight.T).sum(2)
    gaps = logits.max(1, keepdims=True) - logits
    brittle = ((gaps < linear.eps * slopes) & (slopes > 0)).any(1)
    bundle = {"/bundles/model": work / "made"}
    with (
        serve_image.started(env=on_loopback, volumes=bundle) as (sandbox, _),
        Client(json.loads(sandbox.stdout.readline())["grpc"]) as client,
    ):
        verdicts = client.predict(x)
    assert verdicts.prediction.tolist() == best.tolist()
    assert verdicts.brittle[brittle].mean() > 0.9
    assert verdicts.brittle[~brittle].mean() < 0.2


@pytest.mark.release
def test_the_calibration_image_stops_when_it_is_told_to(calibrate_image, linear, tmp_path):
    """Process 1 ignores a signal for which it has no handler."""
    volumes = volumes_of(calibrate_image, tmp_path, "work", "tmp")
    shutil.copy(linear.model, volumes["/work"])
    np.save(volumes["/work"] / "rows.npy", random_rows(200_000))
    arguments = ["calibrate", linear.model.name, "rows.npy", "--eps", linear.eps, "-o", "made"]
    with calibrate_image.started(*arguments, volumes=volumes) as (sandbox, first):
        eventually((volumes["/work"] / "made.resume").exists, 120)
        stop(calibrate_image, first)
        assert sandbox.wait(30) == 130
    assert not (volumes["/work"] / "made").exists()
