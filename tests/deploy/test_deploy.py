"""The image, Compose and Kubernetes files, as far as they can be checked by reading them."""

import json
import os
import sys
from pathlib import Path

import pytest
import yaml

from guard import __version__
from guard.cli import guard
from support.outside import ROOT, program
from support.running import succeed

BIN = Path(sys.executable).parent
# test_kserve.py checks the InferenceService, whose schema is not Kubernetes' own.
MANIFESTS = [path for path in ROOT.glob("deploy/kubernetes/*.yaml") if path.stem != "kserve"]


def stages():
    """Each one's instructions, after those of the stage that it starts from."""
    found = {}
    for line in (ROOT / "Dockerfile").read_text().replace("\\\n", " ").splitlines():
        word, _, rest = line.partition(" ")
        if word == "FROM":
            base, _, name = rest.split()
            steps = found[name] = list(found.get(base, []))
        elif word.isupper():
            steps.append((word, rest))
    return found


def accepted(arguments):
    command, *rest = arguments
    return guard.commands[command].make_context(command, rest, **guard.context_settings).params


def test_hadolint_accepts_the_dockerfile():
    assert succeed(BIN / "hadolint", "--failure-threshold", "style", ROOT / "Dockerfile") == ""


@pytest.mark.parametrize("target", ["serve", "serve-gpu", "calibrate"])
def test_no_target_runs_as_root(target):
    assert dict(stages()[target])["USER"] == "10001:10001"


@pytest.mark.parametrize("mounted", ["BUNDLE", "BUNDLES"])
def test_compose_resolves_and_publishes_on_loopback_only(linear, mounted):
    folder = linear.bundle if mounted == "BUNDLE" else linear.bundle.parent
    variables = {mounted: str(folder), "MODEL": linear.bundle.name, "GRAFANA_PASSWORD": "a test"}
    command = [program("docker-compose"), "-f", ROOT / "deploy/compose.yaml", "--profile", "audit"]
    config = succeed(*command, "config", "--format", "json", env=os.environ | variables)
    services = json.loads(config)["services"]
    assert {p["host_ip"] for s in services.values() for p in s.get("ports", [])} == {"127.0.0.1"}
    mounts = [v for service in services.values() for v in service["volumes"] if v["type"] == "bind"]
    assert [v["source"] for v in mounts if not Path(v["source"]).exists()] == []
    assert {s["build"]["target"] for s in services.values() if "build" in s} <= stages().keys()
    (mount,) = (v for v in services["guard"]["volumes"] if v["type"] == "bind")
    (served,) = accepted(services["guard"]["command"])["bundles"]
    assert mount["source"] / served.relative_to(mount["target"]) == linear.bundle
    assert accepted(services["audit"]["command"])["metrics_file"].parent == Path("/capture")


def test_the_manifests_are_valid():
    out = succeed(BIN / "kubernetes-validate", "--strict", *MANIFESTS)
    resources = sum(len(list(yaml.safe_load_all(path.read_text()))) for path in MANIFESTS)
    assert out.count(" passed ") == resources > 0


@pytest.mark.parametrize("name", ["standalone", "sidecar", "audit"])
def test_the_manifests_run_this_release_with_flags_and_probes_that_exist(server, name):
    spec = next(yaml.safe_load_all((ROOT / f"deploy/kubernetes/{name}.yaml").read_text()))["spec"]
    pod = spec.get("jobTemplate", {"spec": spec})["spec"]["template"]["spec"]
    ours = pod.get("initContainers", pod["containers"])[0]
    assert ours["image"].endswith(f":{__version__}")
    assert accepted(ours["args"]).get("upstream") == (
        "127.0.0.1:9001" if name == "sidecar" else None
    )
    if name != "audit":
        flags = accepted(ours["args"])
        listening = {flags[each] for each in ("port", "http_port", "metrics_port")}
        assert (flags["host"], listening) == ("::", {p["containerPort"] for p in ours["ports"]})
    probes = {key: ours[key]["httpGet"]["path"] for key in ours if key.endswith("Probe")}
    assert [server.http_status(path) for path in probes.values()] == [200] * 3 * (name != "audit")
    assert name != "sidecar" or probes["startupProbe"] == "/livez"
