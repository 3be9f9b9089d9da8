import json
import ssl

import grpc
import pytest
import tritonclient.grpc as triton

from guard import Client, GuardError, Tls
from support.graphs import random_rows
from support.outside import program
from support.rest import INFER, REST, MockRestUpstream, outputs_of, v2_body
from support.running import run, serving, succeed, triton_input
from support.wire import MockUpstream, infer

pytestmark = pytest.mark.slow

X = random_rows(50)


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """A folder of self-signed certificates, so each is its own authority."""
    folder = tmp_path_factory.mktemp("tls")
    for name, subject in {
        "server": "IP:127.0.0.1",
        "client": "DNS:client",
        "named": "DNS:model",
    }.items():
        new = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        names = f"-subj /CN={name} -addext subjectAltName={subject}"
        files = f"-out {name}.crt -keyout {name}.key"
        succeed(program("openssl"), *f"{new} {names} {files}".split(), cwd=folder)
    return folder


def flags(prefix, pem, name):
    return [f"--{prefix}-cert", pem / f"{name}.crt", f"--{prefix}-key", pem / f"{name}.key"]


def test_tls_with_plaintext_health_beside_it(linear, pem):
    with serving(linear.bundle, *flags("tls", pem, "server")) as server:
        with triton.InferenceServerClient(
            server.grpc, ssl=True, root_certificates=pem / "server.crt"
        ) as client:
            assert client.infer("linear", [triton_input("x", X)]).as_numpy("y").shape == (50, 5)
        with Client(server.grpc) as client, pytest.raises(GuardError, match="TLS"):
            client.predict(X)
        assert [server.http_status(path) for path in ("/livez", "/readyz")] == [200, 200]


def test_mutual_tls_admits_only_its_clients(guard, linear, pem):
    ca = pem / "server.crt"
    with serving(
        linear.bundle, *flags("tls", pem, "server"), "--tls-client-ca", pem / "client.crt"
    ) as server:
        assert (
            guard(
                "predict", server.grpc, linear.data, "--tls-ca", ca, *flags("tls", pem, "client")
            )[0]
            == 0
        )
        for tls in (Tls(ca), Tls(ca, pem / "named.crt", pem / "named.key")):
            with Client(server.grpc, tls=tls) as client, pytest.raises(GuardError, match="UNAVAIL"):
                client.predict(X)


def test_mutual_tls_to_the_upstream(linear, pem):
    key, cert, ca = ((pem / name).read_bytes() for name in ("named.key", "named.crt", "client.crt"))
    credentials = grpc.ssl_server_credentials([(key, cert)], ca, require_client_auth=True)
    with MockUpstream(linear.logits).listening(credentials=credentials) as upstream:
        sidecar = [
            linear.bundle,
            "--upstream",
            upstream.address,
            "--upstream-ca",
            pem / "named.crt",
        ]
        ours, name = flags("upstream", pem, "client"), ["--upstream-server-name", "model"]
        with serving(*sidecar, *ours, *name) as server:
            assert not infer(server.grpc, X).as_numpy("guard_brittle").all()
        for half in (ours, name):
            with serving(*sidecar, *half) as server, pytest.raises(grpc.RpcError, match="UNAVAIL"):
                infer(server.grpc, X)


def test_a_key_of_another_certificate_is_refused(pem):
    with pytest.raises(GuardError, match="KEY_VALUES_MISMATCH"):
        Tls(None, pem / "server.crt", pem / "client.key").for_server()


def test_rest_has_the_same_mutual_tls_on_both_sides(linear, pem):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=pem / "client.crt")
    context.load_cert_chain(pem / "named.crt", pem / "named.key")
    context.verify_mode = ssl.CERT_REQUIRED
    ours = [*REST, *flags("tls", pem, "server"), "--tls-client-ca", pem / "client.crt"]
    theirs = [*flags("upstream", pem, "client"), "--upstream-ca", pem / "named.crt"]
    curl = [
        program("curl"),
        "-s",
        "--noproxy",
        "*",
        "--cacert",
        pem / "server.crt",
        "-d",
        json.dumps(v2_body(X)),
    ]
    known = ["--cert", pem / "client.crt", "--key", pem / "client.key"]
    with MockRestUpstream(linear.logits).listening(context=context) as upstream:
        sidecar = [linear.bundle, *ours, *theirs, "--upstream", upstream.address]
        with serving(*sidecar, "--upstream-server-name", "model") as server:
            reply = json.loads(succeed(*curl, *known, f"https://{server.http}{INFER}"))
            assert not outputs_of(reply)["guard_brittle"].all()
            assert run(*curl, f"https://{server.http}{INFER}").returncode
        with serving(*sidecar) as server:
            assert "Certificate" in succeed(*curl, *known, f"https://{server.http}{INFER}")
