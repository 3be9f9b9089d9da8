"""Binding the two ports, serving until a signal, and stopping without dropping a request."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

import grpc
from prometheus_client import CollectorRegistry, make_wsgi_app, start_http_server

from guard.backends.upstream import Upstream
from guard.capture.recorder import Capture
from guard.errors import GuardError
from guard.metrics import UNKNOWN_MODEL, Metrics
from guard.protocol.messages import INFERENCE_SERVICE
from guard.server.core.admission import Limits
from guard.server.grpc.health import Health
from guard.server.grpc.lookups import own_lookups
from guard.server.grpc.proxy import Proxy
from guard.server.grpc.reflection import reflection_handlers
from guard.server.grpc.service import Inference
from guard.server.grpc.streams import Streams
from guard.server.logs import logging_as_json
from guard.server.models import Models
from guard.server.settings import Settings

log = logging.getLogger(__name__)

_GRACE_SECONDS = 20  # Within the 30 that Kubernetes allows by default.
_FLUSH_SECONDS = 5
# Each call leaves a few cycles behind. By default they would be collected every few requests.
_GC_THRESHOLD = 5000


@dataclass(frozen=True)
class Addresses:
    """HOST:PORT of each listener, with the ports that the system chose in place of 0."""

    grpc: str
    metrics: str


def serve(
    paths: Mapping[str, Path], settings: Settings, on_ready: Callable[[Addresses], None]
) -> None:
    """Serve until SIGINT or SIGTERM, and reload on SIGHUP."""

    async def until_signal() -> None:
        signals: asyncio.Queue[int] = asyncio.Queue()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
        async with running(paths, settings) as (addresses, models):
            gc.freeze()
            gc.set_threshold(_GC_THRESHOLD)
            on_ready(addresses)
            while await signals.get() == signal.SIGHUP:
                await models.reload()

    if sys.platform == "win32":
        raise GuardError("the server needs Linux or macOS; run it under WSL or in a container")
    import uvloop

    _stop_preempting()
    with logging_as_json():
        uvloop.run(until_signal())


@contextlib.asynccontextmanager
async def running(
    paths: Mapping[str, Path], settings: Settings
) -> AsyncIterator[tuple[Addresses, Models]]:
    """Both listeners are up inside the block. On leaving it, accepted requests are answered."""
    host, max_bytes = settings.host.strip("[]"), settings.max_message_mb << 20
    credentials = settings.tls and settings.tls.for_server()
    _check_free(host, settings.metrics_port, "--metrics-port")
    _check_free(host, settings.port, "--port")
    async with contextlib.AsyncExitStack() as stack:
        upstream = None
        if (given := settings.upstream) is not None:
            upstream = Upstream(given.address, max_bytes, given.tls, given.server_name)
            stack.push_async_callback(upstream.close)
        metrics, limits = Metrics([*paths, UNKNOWN_MODEL]), Limits(settings.max_in_flight)
        registry, capture = CollectorRegistry(), None
        registry.register(metrics)
        if settings.capture is not None:
            registry.register(capture := Capture(settings.capture, list(paths)))
            stack.enter_context(capture.running())
        models = Models(paths, settings, metrics, upstream, capture)
        stack.push_async_callback(models.close)
        await models.load()
        _in_background(stack, models.maintain())
        if upstream is not None:
            _in_background(stack, upstream.watch(models.upstream_changed))

        health = Health(lambda: models.ready)
        metrics_port = _export(stack, registry, health, host, settings.metrics_port)
        inference = Inference(models, metrics, limits, upstream)
        streams = Streams(inference, models, upstream)
        server = grpc.aio.server(
            handlers=_handlers(inference, streams, models, health, upstream),
            options=[
                ("grpc.max_receive_message_length", max_bytes),
                ("grpc.so_reuseport", 0),  # Else a second server would share the port in silence.
                ("grpc.enable_channelz", 0),
            ],
        )
        _check_free(host, settings.port, "--port")  # The metrics may have just taken it.
        address = _address(host, settings.port)
        port = (
            server.add_secure_port(address, credentials)
            if credentials
            else server.add_insecure_port(address)
        )
        await server.start()
        health.listening = True
        addresses = Addresses(_address(host, port), _address(host, metrics_port))
        log.info("listening", extra=asdict(addresses))
        try:
            yield addresses, models
        finally:
            log.info("stopping")
            health.stopping = True
            await asyncio.sleep(settings.drain_seconds)
            streams.close()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(limits.close(), _GRACE_SECONDS)
            await server.stop(_FLUSH_SECONDS)
            answered = sum(model.requests["OK"] for model in metrics.models.values())
            log.info("stopped", extra={"answered": answered})


def _stop_preempting() -> None:
    """gRPC's threads wake each other for every message. On Linux, let each finish its turn first.

    That takes about a fifth off a request's CPU, and changes no share of it.
    """
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _handlers(
    inference: Inference,
    streams: Streams,
    models: Models,
    health: Health,
    upstream: Upstream | None,
) -> list[grpc.GenericRpcHandler]:
    services = (
        {INFERENCE_SERVICE: own_lookups(models, health)}
        if upstream is None
        else Proxy(upstream, models, health).services()
    )
    services[INFERENCE_SERVICE]["ModelInfer"] = inference.model_infer
    methods: dict[str, dict[str, grpc.RpcMethodHandler[bytes, bytes]]] = {
        service: {name: grpc.unary_unary_rpc_method_handler(each) for name, each in unary.items()}
        for service, unary in services.items()
    }
    methods[INFERENCE_SERVICE]["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(
        streams.model_stream_infer
    )
    ours = [grpc.method_handlers_generic_handler(*pair) for pair in methods.items()]
    return [*ours, health.handler(), *reflection_handlers()]


def _export(
    stack: contextlib.AsyncExitStack,
    registry: CollectorRegistry,
    health: Health,
    host: str,
    port: int,
) -> int:
    exporter, _ = start_http_server(port, host, registry)
    stack.callback(exporter.server_close)
    stack.callback(exporter.shutdown)
    exporter.set_app(health.in_front_of(make_wsgi_app(registry)))
    return exporter.server_port


def _in_background(stack: contextlib.AsyncExitStack, work: Coroutine[None, None, None]) -> None:
    stack.callback(asyncio.create_task(work).cancel)


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _check_free(host: str, port: int, flag: str) -> None:
    """gRPC does not say why it could not bind, so ask the system first."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(address)
    except (OSError, UnicodeError) as error:
        raise GuardError(
            f"cannot listen on {_address(host, port)}: {getattr(error, 'strerror', error)}; "
            f"choose another {flag} or --host"
        ) from error
