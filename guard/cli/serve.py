"""`guard serve`"""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from guard.backends.devices import DEVICES
from guard.bundle.folder import served_name
from guard.capture.recorder import CaptureSettings
from guard.cli import kserve
from guard.detection.probes import DEFAULT_TOLERANCE
from guard.errors import GuardError, quote
from guard.protocol.values import Headers
from guard.server import lifecycle
from guard.server.core.actions.policy import ActionSettings
from guard.server.core.models import ModelSettings
from guard.server.settings import Settings, UpstreamSettings
from guard.tls import Tls

_PATH = click.Path(path_type=Path, readable=False)
_PORT = click.IntRange(0, 65_535)
_MAX_NAME_LENGTH = 255


def _option(flag: str, *names: str, **settings: Any) -> Callable[[Any], Any]:
    variable = "GUARD_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, *names, envvar=variable, show_envvar=True, **settings)


@click.command()
@click.argument("bundles", metavar="BUNDLE...", type=_PATH, nargs=-1, required=True)
@_option("--name", help="The model's name.  [default: the bundle folder's]")
@_option("--host", default="127.0.0.1", help="The address that every port listens on.")
@_option("--port", type=_PORT, default=8001, help="For gRPC. 0 takes a free one.")
@_option("--http-port", type=_PORT, help="For REST, which is off by default. 0 takes a free one.")
@_option("--metrics-port", type=_PORT, default=8002, help="For /metrics. 0 takes a free one.")
@_option("--max-message-mb", type=click.IntRange(1, 2047), default=256, help="In MiB, a request.")
@_option(
    "--max-in-flight",
    type=click.IntRange(min=1),
    default=4096,
    help="Requests past this many are refused at once.",
)
@_option(
    "--max-memory-mb",
    type=click.IntRange(1, 1 << 30),
    help="In MiB. Requests wait or are refused to stay under it.  [default: the container's limit]",
)
@_option(
    "--on-brittle",
    type=click.Choice(["flag", "reject", "fallback"]),
    default="flag",
    help="What a flagged row gets.",
)
@_option("--fallback", metavar="NAME", help="The served or upstream model that answers for it.")
@_option("--review-log", type=_PATH, metavar="FILE", help="Add a JSON line for each flagged row.")
@_option("--review-inputs", type=_PATH, metavar="DIR", help="Keep each flagged input as it came.")
@_option("--review-mb", type=click.IntRange(1, 1 << 30), default=1024, help="In MiB, all of DIR.")
@_option("--fail-closed", is_flag=True, help="Never skip an action. This is the default.")
@_option(
    "--fail-open",
    is_flag=True,
    help="Only flag the rows of a stale or unprobed model, and those that the fallback fails on.",
)
@_option("--allow-examples", is_flag=True, help="Give adversarial examples to clients that ask.")
@_option(
    "--allow-model-control",
    is_flag=True,
    help="Let clients load and unload the upstream's models.",
)
@_option("--device", type=click.Choice(DEVICES), default="cpu", help="For the model.")
@_option("--watch", is_flag=True, help="Reload a bundle when it changes, as SIGHUP does.")
@_option("--probe-seconds", type=click.FloatRange(0.01, 1e6), default=30, help="Between probes.")
@_option(
    "--probe-tolerance",
    type=click.FloatRange(0, 1),
    default=DEFAULT_TOLERANCE,
    help="How far logits may be from the bundle's, as a share of their size.",
)
@_option(
    "--drain-seconds",
    type=click.FloatRange(0, 3600),
    default=0,
    help="After SIGTERM, report not ready but keep serving for this long.",
)
@_option("--capture", type=_PATH, metavar="DIR", help="Keep a sample of live inputs, for audits.")
@_option(
    "--capture-rows",
    type=click.IntRange(1, 100_000),
    default=4000,
    help="The most that it keeps of a day, for each model.",
)
@_option("--capture-mb", type=click.IntRange(1, 16_384), default=1024, help="In MiB, all of DIR.")
@_option("--tls-cert", type=_PATH, help="Serve over TLS, with this PEM certificate.")
@_option("--tls-key", type=_PATH, help="Its key.")
@_option("--tls-client-ca", type=_PATH, help="Require clients' certificates from this authority.")
@_option("--upstream", metavar="[http://]HOST:PORT", help="Be a sidecar: this runs the model.")
@_option("--upstream-protocol", type=click.Choice(["v2", "v1"]), default="v2", help="Over REST.")
@_option("--upstream-tls", is_flag=True, help="Reach it over TLS. The next four imply it.")
@_option("--upstream-ca", type=_PATH, help="Who vouches for it.  [default: the public ones]")
@_option("--upstream-cert", type=_PATH, help="Our own certificate, for mutual TLS.")
@_option("--upstream-key", type=_PATH, help="Its key.")
@_option("--upstream-server-name", help="The name in its certificate, if that is not HOST.")
@_option(
    "--upstream-probe-header",
    metavar="KEY=VALUE",
    help="A header for our own probes, such as the upstream's authorization.",
)
@_option("--json", "as_json", is_flag=True, help="Announce the addresses as one line of JSON.")
@click.pass_context
def serve(context: click.Context, /, **_: Any) -> None:
    """Serve each BUNDLE over gRPC and REST, with a flag on every prediction."""
    flags = kserve.translated(context)
    paths, as_json = _by_name(flags.pop("bundles"), flags.pop("name")), flags.pop("as_json")

    def announce(addresses: lifecycle.Addresses) -> None:
        if as_json:
            click.echo(json.dumps({"models": list(paths), **addresses.listed()}))
        else:
            rest = "" if addresses.http is None else f" and over REST on {addresses.http}"
            click.echo(
                f"Serving {', '.join(paths)} on {addresses.grpc}{rest}, "
                f"with metrics at http://{addresses.metrics}/metrics"
            )

    def take(*names: str) -> list[Any]:
        return [flags.pop(each) for each in names]

    files = take("tls_client_ca", "tls_cert", "tls_key")
    folder, rows, megabytes = take("capture", "capture_rows", "capture_mb")
    probe_headers = _probe_headers(flags["upstream_probe_header"])
    upstream = _upstream(flags)
    device, seconds, tolerance, watch = take("device", "probe_seconds", "probe_tolerance", "watch")
    on_brittle, fallback, review_log = take("on_brittle", "fallback", "review_log")
    fail_closed, fail_open = take("fail_closed", "fail_open")
    kept = take("review_inputs", "review_mb")
    actions = ActionSettings(on_brittle, fallback, review_log, fail_closed or not fail_open, *kept)
    allowed = take("allow_examples", "allow_model_control")
    settings = Settings(
        tls=Tls(*files) if any(files) else None,
        upstream=upstream,
        capture=None if folder is None else CaptureSettings(folder, rows, megabytes),
        models=ModelSettings(device, seconds, tolerance, probe_headers, watch, *allowed),
        actions=actions,
        **flags,
    )
    lifecycle.serve(paths, settings, announce)


serve.params.extend(kserve.OPTIONS)


def _upstream(flags: dict[str, Any]) -> UpstreamSettings | None:
    """Takes its flags out of `flags`."""
    address = flags.pop("upstream")
    given = {key: flags.pop(key) for key in list(flags) if key.startswith("upstream_")}
    if address is None:
        unused = [key for key, value in given.items() if value and value != "v2"]
        if unused:
            flag = "--" + unused[0].replace("_", "-")
            raise GuardError(f"{flag} is for a sidecar; give --upstream HOST:PORT too")
        return None
    if flags["device"] != "cpu":
        raise GuardError("a sidecar works on the CPU, so it takes no --device; leave that out")
    files = [given[f"upstream_{part}"] for part in ("ca", "cert", "key")]
    server_name = given["upstream_server_name"]
    tls = Tls(*files) if given["upstream_tls"] or server_name or any(files) else None
    return UpstreamSettings(address, tls, server_name, given["upstream_protocol"])


def _probe_headers(header: str | None) -> Headers:
    if header is None:
        return ()
    if not (parts := re.fullmatch(r"([\w.-]+)=([ -~]*)", header, re.ASCII)):
        raise GuardError("--upstream-probe-header is not KEY=VALUE; give that, in plain ASCII")
    return [(parts[1].lower(), parts[2])]


def _by_name(bundles: tuple[Path, ...], given: str | None) -> dict[str, Path]:
    if given is not None and len(bundles) > 1:
        raise GuardError("--name fits one bundle only; leave it out to use the folders' names")
    named: dict[str, Path] = {}
    for path in bundles:
        name = served_name(path) if given is None else given
        if not (name.isprintable() and 0 < len(name) <= _MAX_NAME_LENGTH):
            raise GuardError(f"{quote(name)} cannot name a model; give a short, printable --name")
        if name in named:
            raise GuardError(f"{named[name]} and {path} would both be {name!r}; rename one")
        named[name] = path
    return named
