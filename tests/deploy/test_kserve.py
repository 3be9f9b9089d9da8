"""The InferenceService in deploy/, with its transformer in front of a real KServe predictor."""

import json
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest
import yaml

from guard import Guard, __version__
from servers.launch import PEERS, launched
from support.graphs import random_rows
from support.outside import ROOT, absent
from support.rest import send
from support.running import FREE_PORTS, GUARD, Server, eventually, free_port, succeed

pytestmark = pytest.mark.slow

SERVICE = yaml.safe_load((ROOT / "deploy/kubernetes/kserve.yaml").read_text())
NAME = SERVICE["metadata"]["name"]
(CONTAINER,) = SERVICE["spec"]["transformer"]["containers"]
X = random_rows(40, seed=4)


@pytest.fixture(scope="module")
def sdk():
    if not (PEERS / "kserve/.installed").exists():
        absent("needs kserve: run `make peers`")
    command = [PEERS / "kserve/bin/python", "-P", ROOT / "tests/support/kserve_sdk.py"]
    return lambda job, **keywords: json.loads(succeed(*command, job, input=json.dumps(keywords)))


@pytest.fixture(scope="module")
def mounted(linear, tmp_path_factory):
    """What KServe mounts at /mnt/models. The predictor's model is beside the bundle."""
    folder = tmp_path_factory.mktemp("models")
    for name in ("model", NAME):
        shutil.copytree(linear.bundle, folder / name)
    return folder


@pytest.fixture(scope="module")
def predictor(sdk, mounted):
    with launched("kserve", mounted / NAME) as running:
        yield running


@pytest.fixture(scope="module")
def direct(sdk, predictor):
    return sdk("replies", name=NAME, http=predictor.http, grpc=predictor.address, rows=X.tolist())


@contextmanager
def transformer(arguments, mounted, host, *more):
    """Started as KServe's controller does it, but on loopback and on free ports."""
    own = [each.replace("/mnt/models", str(mounted)) for each in arguments]
    own += ["--host=127.0.0.1", "--drain-seconds=0", "--json", *FREE_PORTS]
    appended = ["--model_name", NAME, "--predictor_host", host, "--http_port", str(free_port())]
    with subprocess.Popen([*GUARD, *own, *appended, *more], stdout=subprocess.PIPE) as process:
        try:
            server = Server(process, **json.loads(process.stdout.readline()))
            assert (server.models, server.http) == ([NAME], f"127.0.0.1:{appended[-1]}")
            yield server
        finally:
            process.terminate()
    assert process.returncode == 0


def probes(server):
    kinds = ("startup", "liveness", "readiness")
    return [send(server.http, CONTAINER[f"{kind}Probe"]["httpGet"]["path"])[0] for kind in kinds]


def without_protocol():
    return [each for each in CONTAINER["args"] if not each.startswith("--predictor_protocol")]


def test_the_manifest_fits_the_schemas_of_kserve_and_kubernetes(sdk, tmp_path):
    misspelt = {**SERVICE["spec"]["transformer"], "minReplica": 2}
    services = [SERVICE, {**SERVICE, "spec": {"transformer": misspelt}}]
    found = sdk("unknown_fields", value=services, kind="list[V1beta1InferenceService]")
    assert found == [".1.spec.transformer.minReplica"]

    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": NAME}}
    (tmp_path / "pod.yaml").write_text(yaml.dump(pod | {"spec": {"containers": [CONTAINER]}}))
    validate = Path(sys.executable).with_name("kubernetes-validate")
    assert " passed " in succeed(validate, "--strict", tmp_path / "pod.yaml")

    assert CONTAINER["image"].endswith(f":{__version__}")
    protocol = SERVICE["spec"]["predictor"]["model"]["protocolVersion"]
    assert f"--predictor_protocol={protocol}" in CONTAINER["args"]
    probed = {value["httpGet"]["port"] for key, value in CONTAINER.items() if key.endswith("Probe")}
    assert [port["containerPort"] for port in CONTAINER["ports"]] == list(probed) == [8080]


@pytest.mark.parametrize(
    ("arguments", "port", "more"),
    [
        pytest.param(CONTAINER["args"], "http", [], id="as shipped"),
        pytest.param(without_protocol(), "http", ["--workers", "8"], id="v1, with a concurrency"),
        pytest.param(without_protocol(), "address", ["--protocol", "grpc-v2"], id="ModelMesh"),
    ],
)
def test_kserves_clients_get_the_predictors_answers_and_the_flag(
    sdk, predictor, direct, mounted, linear, arguments, port, more
):
    with transformer(arguments, mounted, getattr(predictor, port), *more) as server:
        eventually(lambda: probes(server) == [200, 200, 200])
        guarded = sdk("replies", name=NAME, http=server.http, grpc=server.grpc, rows=X.tolist())
        assert server.metric("guard_predictions_total", model=NAME) == 4 * len(X)
        assert server.metric("guard_uncovered_predictions_total") == 0

    expected = Guard.load(linear.bundle).predict(X).brittle.tolist()
    assert 0 < sum(expected) < len(X)
    assert guarded.pop("health") == [True] * 8
    for client, reply in guarded.items():
        scores = "predictions" if client == "v1" else "y"
        assert reply[scores] == direct[client][scores], client
        np.testing.assert_allclose(reply[scores], linear.logits(X), atol=1e-5)
        assert reply["guard_brittle"] == expected, client


@pytest.mark.parametrize("arguments", [CONTAINER["args"], without_protocol()], ids=["v2", "v1"])
def test_without_its_predictor_it_is_live_but_not_ready(sdk, mounted, arguments):
    with ExitStack() as stack:
        predictor = stack.enter_context(launched("kserve", mounted / NAME))
        with transformer(arguments, mounted, predictor.http) as server:
            eventually(lambda: probes(server) == [200, 200, 200])
            stack.close()
            eventually(lambda: probes(server) == [200, 200, 503])
