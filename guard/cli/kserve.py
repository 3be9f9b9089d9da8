"""The arguments of a KServe transformer, as flags of `guard serve`.

KServe's controller appends `--model_name`, `--predictor_host` and `--http_port` to a transformer's
arguments, unless they are there already. It adds `--workers` for a `containerConcurrency`, and
`--protocol` under ModelMesh. The rest are those that users give to KServe's own transformers.
"""

from enum import Enum
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click
from click.core import ParameterSource

from guard.cli.commands import Option
from guard.errors import GuardError, quote

_FILE = click.Path(path_type=Path, readable=False)
_PORT = click.IntRange(0, 65_535)
_DEFAULT_PROTOCOL = "v1"  # KServe's. Its controller does not say which one the predictor speaks.
_GRPC = "grpc-v2"
_HTTP_PORT, _HTTPS_PORT = 8080, 8443


def options(group: Enum) -> list[Option]:
    """KServe's arguments, under the heading `group`.

    None reads a GUARD_ variable: Kubernetes sets GUARD_PREDICTOR_* for an InferenceService "guard".
    """
    option = partial(Option, group=group, show_envvar=True)
    return [
        option(
            ["--model_name"],
            metavar="NAME",
            help="This is --name. Several bundles keep their folders' names.",
        ),
        option(
            ["--predictor_host"],
            metavar="HOST[:PORT]",
            help="Be a sidecar for this predictor, as with --upstream. The default port is 80, or "
            "443 with TLS.",
        ),
        option(
            ["--predictor_protocol", "--protocol"],
            type=click.Choice([_DEFAULT_PROTOCOL, "v2", _GRPC]),
            help="Speak this protocol to the predictor. The default is v1, as in KServe, so give "
            "v2 for Triton or MLServer.",
        ),
        option(
            ["--predictor_use_ssl"],
            type=bool,
            help="If true, reach the predictor over TLS, as with --upstream-tls.",
        ),
        option(
            ["--http_port", "rest_port"],
            type=_PORT,
            metavar="N",
            help="This is --http-port. As in KServe, --ssl_certfile moves a port of 8080 to 8443.",
        ),
        option(["--grpc_port"], type=_PORT, metavar="N", help="This is --port."),
        option(
            ["--ssl_certfile"],
            type=_FILE,
            envvar="KSERVE_TLS_CERT_FILE",
            help="This is --tls-cert.",
        ),
        option(
            ["--ssl_keyfile"], type=_FILE, envvar="KSERVE_TLS_KEY_FILE", help="This is --tls-key."
        ),
        option(
            ["--workers"],
            type=int,
            metavar="N",
            expose_value=False,
            help="This changes nothing, since one process serves every request.",
        ),
        option(
            ["--enable_predictor_health_check"],
            is_flag=True,
            expose_value=False,
            help="This changes nothing, since a sidecar is always ready only while its predictor "
            "answers.",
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
    """The predictor's address for `--upstream`. Its Service has HTTP's ports, even for gRPC."""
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
