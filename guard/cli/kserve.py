"""The arguments of a KServe transformer, as flags of `guard serve`.

KServe's controller appends `--model_name`, `--predictor_host` and `--http_port` to a transformer's
arguments, unless they are there already. It adds `--workers` for a `containerConcurrency`, and
`--protocol` under ModelMesh. The rest are those that users give to KServe's own transformers.
"""

from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click
from click.core import ParameterSource

from guard.errors import GuardError, quote

_FILE = click.Path(path_type=Path, readable=False)
_PORT = click.IntRange(0, 65_535)
_DEFAULT_PROTOCOL = "v1"  # KServe's. Its controller does not say which one the predictor speaks.
_GRPC = "grpc-v2"
_HTTP_PORT, _HTTPS_PORT = 8080, 8443

# None reads a GUARD_ variable: Kubernetes sets GUARD_PREDICTOR_* for an InferenceService "guard".
OPTIONS = [
    click.Option(["--model_name"], help="KServe's name for --name."),
    click.Option(["--predictor_host"], metavar="HOST[:PORT]", help="KServe's name for --upstream."),
    click.Option(
        ["--predictor_protocol", "--protocol"],
        type=click.Choice([_DEFAULT_PROTOCOL, "v2", _GRPC]),
        help=f"What that predictor speaks.  [default: {_DEFAULT_PROTOCOL}]",
    ),
    click.Option(["--predictor_use_ssl"], type=bool, help="Reach it over TLS."),
    click.Option(["--http_port", "rest_port"], type=_PORT, help="KServe's name for --http-port."),
    click.Option(["--grpc_port"], type=_PORT, help="KServe's name for --port."),
    click.Option(
        ["--ssl_certfile"],
        type=_FILE,
        envvar="KSERVE_TLS_CERT_FILE",
        help="KServe's name for --tls-cert.",
    ),
    click.Option(
        ["--ssl_keyfile"],
        type=_FILE,
        envvar="KSERVE_TLS_KEY_FILE",
        help="KServe's name for --tls-key.",
    ),
    # One process serves all requests, and its readiness always follows the predictor's.
    click.Option(["--workers"], type=int, hidden=True, expose_value=False),
    click.Option(
        ["--enable_predictor_health_check"], is_flag=True, hidden=True, expose_value=False
    ),
]


def translated(context: click.Context) -> dict[str, Any]:
    """The parameters of `guard serve`, with each of KServe's replaced by the one that it means."""
    flags = dict(context.params)
    spelling = {option.name: option.opts[0] for option in context.command.params}

    def is_given(ours: str) -> bool:
        return context.get_parameter_source(ours) is not ParameterSource.DEFAULT

    def assign(ours: str, theirs: str, value: object) -> None:
        if value is None:
            return
        if is_given(ours) and flags[ours] != value:
            raise GuardError(
                f"{spelling[ours]} is {quote(str(flags[ours]))}, but KServe's {spelling[theirs]} "
                f"makes it {quote(str(value))}; give only {spelling[theirs]}, and KServe adds no "
                "other"
            )
        flags[ours] = value

    name = flags.pop("model_name")
    if len(flags["bundles"]) == 1:  # Several keep their folders' names, since KServe insists on it.
        assign("name", "model_name", name)
    # The controller appends 8080 regardless, and KServe's own transformers then move in this way.
    if flags["ssl_certfile"] and flags["rest_port"] == _HTTP_PORT:
        flags["rest_port"] = _HTTPS_PORT
    for ours, theirs in [
        ("http_port", "rest_port"),
        ("port", "grpc_port"),
        ("tls_cert", "ssl_certfile"),
        ("tls_key", "ssl_keyfile"),
    ]:
        assign(ours, theirs, flags.pop(theirs))

    host, protocol, use_ssl = (flags.pop(f"predictor_{p}") for p in ("host", "protocol", "use_ssl"))
    if host is None:
        if protocol is not None or use_ssl:
            flag = "--predictor_use_ssl" if use_ssl else "--predictor_protocol"
            raise GuardError(f"{flag} is for a KServe transformer; give --predictor_host too")
        return flags
    if protocol is None:
        protocol = (
            flags["upstream_protocol"] if is_given("upstream_protocol") else _DEFAULT_PROTOCOL
        )
    assign("upstream_protocol", "predictor_protocol", protocol.removeprefix("grpc-"))
    tls_flags = ("tls", "ca", "cert", "key", "server_name")
    secure = bool(use_ssl) or any(flags[f"upstream_{part}"] for part in tls_flags)
    if secure and use_ssl is False:
        raise GuardError("--predictor_use_ssl is false, but an upstream TLS flag is set; drop one")
    flags["upstream_tls"] = secure
    assign("upstream", "predictor_host", _address(host, protocol, secure))
    return flags


def _address(host: str, protocol: str, secure: bool) -> str:
    """As `--upstream` has it. A predictor's Service has HTTP's usual ports, for gRPC too."""
    refusal = GuardError(
        f"--predictor_host is {quote(host)}; give HOST or HOST:PORT, without http://"
    )
    try:
        parts = urlsplit(f"//{host}")
        port = parts.port
    except ValueError:
        raise refusal from None
    if not parts.hostname or parts.netloc != host or "@" in host or host[-1] == ":" or port == 0:
        raise refusal
    if protocol != _GRPC:
        return f"{'https' if secure else 'http'}://{host}"
    return host if port else f"{host}:{443 if secure else 80}"
