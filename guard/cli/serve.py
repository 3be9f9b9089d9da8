"""`guard serve`"""

import json
import re
from collections.abc import Callable
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from guard.backends.devices import DEVICES
from guard.bundle.folder import served_name
from guard.cli import kserve
from guard.cli.commands import Argument, Command, Option
from guard.detection.probes import DEFAULT_TOLERANCE
from guard.errors import GuardError, quote
from guard.protocol.infer_types import Headers

if TYPE_CHECKING:
    from guard.server.settings import UpstreamSettings

_PATH = click.Path(path_type=Path, readable=False)
_PORT = click.IntRange(0, 65_535)
_MAX_NAME_LENGTH = 255


class _Group(Enum):
    """The headings under which the help lists the flags, in their order."""

    COMMON = "Common options"
    ACTIONS = "Acting on the flag"
    RECORDS = "Keeping records for reviews and audits"
    SIDECAR = "Running as a sidecar"
    RUNNING = "Running and reloading"
    LIMITS = "Limits"
    SECURITY = "Security"
    KSERVE = "KServe's arguments for a transformer"


def _option(flag: str, *names: str, **settings: Any) -> Callable[[Any], Any]:
    """A flag that also reads a variable: --http-port reads GUARD_HTTP_PORT."""
    variable = "GUARD_" + flag.removeprefix("--").replace("-", "_").upper()
    if isinstance(settings.get("type"), click.IntRange | click.FloatRange):
        settings["metavar"] = "N"
    return click.option(flag, *names, cls=Option, envvar=variable, show_envvar=True, **settings)


@click.command(
    cls=Command,
    examples={
        "Serve a bundle over gRPC on port 8001, and over REST on port 8000.": (
            "guard serve resnet --http-port 8000"
        ),
        "Stand in front of your model server, and keep a sample for audits.": (
            "guard serve resnet --upstream 127.0.0.1:9001 --capture capture"
        ),
    },
)
@click.argument(
    "bundles",
    cls=Argument,
    metavar="BUNDLE...",
    type=_PATH,
    nargs=-1,
    required=True,
    meaning="One or more folders that `guard calibrate` wrote.",
)
@_option(
    "--name",
    group=_Group.COMMON,
    metavar="NAME",
    help="Serve a single bundle under this name. By default each model has the name of its "
    "bundle's folder.",
)
@_option(
    "--host",
    group=_Group.COMMON,
    metavar="ADDRESS",
    default="127.0.0.1",
    help="Listen on this address, on every port. :: is every address of IPv6 and IPv4. Only "
    "mutual TLS authenticates clients, so set that up, or a service mesh, before you leave "
    "loopback.",
)
@_option(
    "--port",
    group=_Group.COMMON,
    type=_PORT,
    default=8001,
    help="Serve gRPC on this port. 0 takes a free one.",
)
@_option(
    "--http-port",
    group=_Group.COMMON,
    type=_PORT,
    help="Also serve REST on this port. 0 takes a free one. REST is off by default.",
)
@_option(
    "--metrics-port",
    group=_Group.COMMON,
    type=_PORT,
    default=8002,
    help="Serve /metrics, /livez and /readyz on this port, always without TLS. 0 takes a free one.",
)
@_option(
    "--on-brittle",
    group=_Group.ACTIONS,
    type=click.Choice(["flag", "reject", "fallback"]),
    default="flag",
    help="Choose what happens to a flagged row. flag answers it and leaves the choice to the "
    "caller. reject fails the whole request. fallback has the model of --fallback answer for "
    "that row.",
)
@_option(
    "--fallback",
    group=_Group.ACTIONS,
    metavar="NAME",
    help="With --on-brittle fallback, send flagged rows to this model. It is another served "
    "bundle or, for a sidecar, any model of the upstream.",
)
@_option(
    "--fail-closed",
    group=_Group.ACTIONS,
    is_flag=True,
    help="Never skip --on-brittle. Every row of a stale or unprobed model is then rejected or "
    "replaced, and a request fails if its fallback does. This is the default, and it wins "
    "over --fail-open.",
)
@_option(
    "--fail-open",
    group=_Group.ACTIONS,
    is_flag=True,
    help="Only flag the rows of a stale or unprobed model, and those that the fallback fails on. "
    "A client can bring about either case, so use this only if you trust your clients.",
)
@_option(
    "--review-log",
    group=_Group.RECORDS,
    type=_PATH,
    metavar="FILE",
    help="Add a JSON line to this file for each flagged row, with its verdict and its request's "
    "id. The log holds no inputs.",
)
@_option(
    "--review-inputs",
    group=_Group.RECORDS,
    type=_PATH,
    metavar="DIR",
    help="Keep each flagged input in this folder as it came, for `guard review`. The folder then "
    "holds your clients' data.",
)
@_option(
    "--review-mb",
    group=_Group.RECORDS,
    type=click.IntRange(1, 1 << 30),
    default=1024,
    help="Keep no more inputs once the folder of --review-inputs holds this many MiB. The server "
    "never removes a file from it.",
)
@_option(
    "--capture",
    group=_Group.RECORDS,
    type=_PATH,
    metavar="DIR",
    help="Keep a uniform sample of live inputs in this folder, for `guard audit`. The folder then "
    "holds your clients' data, unencrypted, for up to 30 days.",
)
@_option(
    "--capture-rows",
    group=_Group.RECORDS,
    type=click.IntRange(1, 100_000),
    default=4000,
    help="Capture at most this many rows of each UTC day for each model.",
)
@_option(
    "--capture-mb",
    group=_Group.RECORDS,
    type=click.IntRange(1, 16_384),
    default=1024,
    help="Keep the folder of --capture within this many MiB, by capturing fewer rows if need be.",
)
@_option(
    "--max-message-mb",
    group=_Group.LIMITS,
    type=click.IntRange(1, 2047),
    default=256,
    help="Refuse a request, or an upstream's reply, of more than this many MiB.",
)
@_option(
    "--max-in-flight",
    group=_Group.LIMITS,
    type=click.IntRange(min=1),
    default=4096,
    help="Refuse new requests at once while this many are waiting or running.",
)
@_option(
    "--max-memory-mb",
    group=_Group.LIMITS,
    type=click.IntRange(1, 1 << 30),
    help="Keep the process under this many MiB, by making requests wait or refusing them. By "
    "default the limit is the container's.",
)
@_option(
    "--device",
    group=_Group.RUNNING,
    type=click.Choice(DEVICES),
    default="cpu",
    help="Run the model on this device. cuda needs the gpu extra, and a sidecar cannot take it.",
)
@_option(
    "--watch",
    group=_Group.RUNNING,
    is_flag=True,
    help="Reload a bundle when its folder changes, or the link that names it. If the new one "
    "cannot be loaded, the old one serves on.",
)
@_option(
    "--probe-seconds",
    group=_Group.RUNNING,
    type=click.FloatRange(0.01, 1e6),
    default=30,
    help="Check this often that the model still gives the calibrated logits on probe inputs. "
    "While it does not, the model is stale, and every row is flagged.",
)
@_option(
    "--probe-tolerance",
    group=_Group.RUNNING,
    type=click.FloatRange(0, 1),
    default=DEFAULT_TOLERANCE,
    help="Let logits differ from the calibrated ones by this share of their size, to allow for "
    "rounding, before the model counts as stale.",
)
@_option(
    "--drain-seconds",
    group=_Group.RUNNING,
    type=click.FloatRange(0, 3600),
    default=0,
    help="After SIGTERM, report not ready but keep serving for this long, so that load balancers "
    "can notice.",
)
@_option(
    "--tls-cert",
    group=_Group.SECURITY,
    type=_PATH,
    help="Serve gRPC and REST over TLS, with this PEM certificate. It is read only at the start.",
)
@_option(
    "--tls-key",
    group=_Group.SECURITY,
    type=_PATH,
    help="Read the private key of --tls-cert from this PEM file, which must have no passphrase.",
)
@_option(
    "--tls-client-ca",
    group=_Group.SECURITY,
    type=_PATH,
    help="Require each client to show a certificate from the authority in this PEM file.",
)
@_option(
    "--allow-examples",
    group=_Group.SECURITY,
    is_flag=True,
    help="Let clients ask for guard_example and guard_explanation. Both hand out adversarial "
    "examples.",
)
@_option(
    "--allow-model-control",
    group=_Group.SECURITY,
    is_flag=True,
    help="Let every client load and unload the upstream's models through a sidecar.",
)
@_option(
    "--upstream",
    group=_Group.SIDECAR,
    metavar="[http://]HOST:PORT",
    help="Be a sidecar, which forwards each request to this model server and adds the flag to its "
    "reply. Give HOST:PORT for gRPC, or http://HOST:PORT or https://HOST:PORT for REST.",
)
@_option(
    "--upstream-protocol",
    group=_Group.SIDECAR,
    type=click.Choice(["v2", "v1"]),
    default="v2",
    help="Speak this protocol to a REST upstream. v2 is the Open Inference Protocol, and v1 is "
    "for a server that has only :predict, such as TensorFlow Serving.",
)
@_option(
    "--upstream-tls",
    group=_Group.SIDECAR,
    is_flag=True,
    help="Reach the upstream over TLS. Each of the next four flags implies this.",
)
@_option(
    "--upstream-ca",
    group=_Group.SIDECAR,
    type=_PATH,
    help="Trust the certificate authority in this PEM file for the upstream, in place of the "
    "public ones.",
)
@_option(
    "--upstream-cert",
    group=_Group.SIDECAR,
    type=_PATH,
    help="Show the upstream this PEM certificate, for mutual TLS.",
)
@_option(
    "--upstream-key",
    group=_Group.SIDECAR,
    type=_PATH,
    help="Read the private key of --upstream-cert from this PEM file.",
)
@_option(
    "--upstream-server-name",
    group=_Group.SIDECAR,
    metavar="NAME",
    help="Expect this name in the upstream's certificate. By default it is the upstream's host.",
)
@_option(
    "--upstream-probe-header",
    group=_Group.SIDECAR,
    metavar="KEY=VALUE",
    help="Send this header with the sidecar's own probes, as when the upstream needs "
    "authorization.",
)
@_option(
    "--json",
    "as_json",
    group=_Group.COMMON,
    is_flag=True,
    help="Once the server is ready, print its addresses as one line of JSON, with the keys "
    "models, grpc, metrics and, with REST, http.",
)
@click.pass_context
def serve(context: click.Context, /, **_: Any) -> None:
    """The server speaks the Open Inference Protocol, as Triton and KServe do. It runs until SIGINT
    or SIGTERM, and SIGHUP reloads the bundles.

    Each flag can also be set by the environment variable that is shown with it. KServe's arguments
    read no GUARD_ variable, and if one contradicts another flag, the command stops and names both.
    """
    # Imported here, so that the help and a usage error need no gRPC.
    from guard.capture.recorder import CaptureSettings
    from guard.server import lifecycle
    from guard.server.core.actions.policy import ActionSettings
    from guard.server.core.models import ModelSettings
    from guard.server.settings import Settings
    from guard.tls import Tls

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


serve.params.extend(kserve.options(_Group.KSERVE))


def _upstream(flags: dict[str, Any]) -> "UpstreamSettings | None":
    """Take the upstream's flags out of `flags`, and return its settings if there is one."""
    from guard.server.settings import UpstreamSettings
    from guard.tls import Tls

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
