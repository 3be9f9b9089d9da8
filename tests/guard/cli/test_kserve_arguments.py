"""What KServe's arguments mean to `guard serve`. tests/deploy runs them before a real predictor."""

from pathlib import Path

import pytest

from guard.server import lifecycle
from guard.server.settings import UpstreamSettings
from guard.tls import Tls

HOST = "iris-predictor.test"
APPENDED = f"--model_name iris --predictor_host {HOST} --http_port 8080"


@pytest.fixture
def serve(guard, monkeypatch):
    """The names and the settings that it would serve with, or else its error. Nothing is bound."""

    def run(line):
        calls = []
        monkeypatch.setattr(lifecycle, "serve", lambda *given: calls.append(given))
        code, _, errors = guard("serve", *line.split())
        assert code == (0 if calls else 2)
        return (list(calls[0][0]), calls[0][1]) if calls else errors

    return run


@pytest.mark.parametrize(
    ("own", "upstream"),
    [
        ("", UpstreamSettings(f"http://{HOST}", protocol="v1")),
        ("--predictor_protocol=v2 --workers 0", UpstreamSettings(f"http://{HOST}")),
        ("--upstream-protocol v2 --name iris --http-port 8080", UpstreamSettings(f"http://{HOST}")),
        ("--protocol grpc-v2 --predictor_use_ssl False", UpstreamSettings(f"{HOST}:80")),
        ("--protocol grpc-v2 --predictor_use_ssl true", UpstreamSettings(f"{HOST}:443", Tls())),
        ("--predictor_use_ssl 1", UpstreamSettings(f"https://{HOST}", Tls(), protocol="v1")),
        ("--protocol v2 --upstream-ca a", UpstreamSettings(f"https://{HOST}", Tls(Path("a")))),
    ],
)
def test_the_appended_arguments_make_a_sidecar(serve, own, upstream):
    names, settings = serve(f"models {own} {APPENDED}")
    assert (names, settings.upstream) == (["iris"], upstream)
    assert (settings.host, settings.http_port) == ("127.0.0.1", 8080)


@pytest.mark.parametrize("host", ["localhost:8085", "[::1]:8085"])
def test_the_arguments_of_a_collocated_transformer(serve, host):
    names, settings = serve(
        f"--model_name=iris --http_port=8080 --grpc_port=8081 --predictor_host={host} "
        "--predictor_protocol=grpc-v2 --enable_predictor_health_check models"
    )
    assert (names, settings.upstream) == (["iris"], UpstreamSettings(host))
    assert (settings.http_port, settings.port) == (8080, 8081)


def test_several_bundles_keep_their_names(serve):
    assert serve(f"a b {APPENDED}")[0] == ["a", "b"]


def test_kserves_variables_turn_on_tls_and_those_of_its_services_do_no_harm(serve, monkeypatch):
    monkeypatch.setenv("GUARD_PREDICTOR_PORT", "tcp://guard-predictor:80")
    monkeypatch.setenv("KSERVE_TLS_CERT_FILE", "tls.crt")
    monkeypatch.setenv("KSERVE_TLS_KEY_FILE", "tls.key")
    settings = serve(f"models {APPENDED}")[1]
    assert (settings.tls, settings.http_port) == (Tls(None, Path("tls.crt"), Path("tls.key")), 8443)
    assert serve("models --http_port 9000")[1].http_port == 9000


@pytest.mark.parametrize(
    ("line", "error"),
    [
        (f"--name other {APPENDED}", "--name is 'other', but KServe's --model_name"),
        (f"--http-port 8000 {APPENDED}", "give only --http_port"),
        (f"--upstream 127.0.0.1:9 {APPENDED}", "give only --predictor_host"),
        (f"--upstream-protocol v1 --protocol grpc-v2 {APPENDED}", "only --predictor_protocol"),
        (f"--upstream-tls --predictor_use_ssl false {APPENDED}", "--predictor_use_ssl is false"),
        ("--port 8001 --grpc_port 8081", "give only --grpc_port"),
        ("--predictor_protocol v2", "give --predictor_host too"),
        ("--predictor_use_ssl true", "give --predictor_host too"),
        *(
            (f"--predictor_host={host}", "give HOST or HOST:PORT")
            for host in ("", "http://a", "a:b", "a:", "a:0", "a:70000", "a/b", "u@a", "[::1", ":80")
        ),
        ("--http_port 8001", "--port and --http-port are both 8001"),
        ("--metrics-port 8001", "--port and --metrics-port are both 8001"),
        ("--predictor_host localhost:8080 --http_port 8080 --host ::", "own --http-port"),
        ("--predictor_host localhost --http_port 80 --host 0.0.0.0", "own --http-port"),
        ("--upstream 127.0.0.1:8001", "own --port, so it would call itself"),
    ],
)
def test_a_contradiction_stops_it(serve, line, error):
    assert error in serve(f"models {line}")


def test_a_variable_contradicts_as_its_flag_does(serve, monkeypatch):
    monkeypatch.setenv("GUARD_NAME", "other")
    assert "--name is 'other'" in serve(f"models {APPENDED}")


@pytest.mark.parametrize(
    "line",
    [
        "--upstream triton:8001 --host ::",
        "--upstream 127.0.0.2:8001",
        "--upstream [::1]:8001 --host 0.0.0.0",
        "--upstream unix:/run/model.sock",
    ],
)
def test_an_upstream_elsewhere_may_have_the_same_port(serve, line):
    assert serve(f"models {line}")[1].port == 8001
