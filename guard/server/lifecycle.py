"""Binding the ports, serving until a signal, and stopping without dropping a request.

On SIGTERM the server reports not ready, and serves on for --drain-seconds, so that load balancers
can notice. Then it refuses new requests with UNAVAILABLE, and gives accepted ones 20 seconds. A
stream ends with UNAVAILABLE after the replies to all that was read from it. gRPC itself may give
CANCELLED to a call that arrives as the port closes; that call was never run.
"""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import sys
import warnings
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from dataclasses import dataclass
from pathlib import Path

from prometheus_client import CollectorRegistry

from guard.backends import arena
from guard.backends.onnx_runtime import import_onnxruntime
from guard.capture.recorder import Capture
from guard.errors import GuardError
from guard.metrics import UNKNOWN_MODEL, Metrics
from guard.server.core import event_loop
from guard.server.core.actions.policy import Policy
from guard.server.core.admission import InFlightLimit
from guard.server.core.lookups import Lookups
from guard.server.core.memory import Memory, container_limit
from guard.server.core.models import Models
from guard.server.core.service import Service
from guard.server.core.upstream import Upstream
from guard.server.exporter import exporting
from guard.server.grpc.listener import GrpcListener
from guard.server.grpc.upstream import GrpcUpstream
from guard.server.logs import logging_as_json
from guard.server.settings import Settings, UpstreamSettings
from guard.server.sockets import address_of, check_free, connections_for_each, listen

log = logging.getLogger(__name__)

_GRACE_SECONDS = 20  # Within the 30 that Kubernetes allows by default.
_FLUSH_SECONDS = 5
# Each call leaves a few cycles behind. By default they would be collected every few requests.
_GC_THRESHOLD = 5000
# Each call into gRPC gives up the interpreter's lock, and may wait this long for another thread.
_SWITCH_SECONDS = 0.0005


@dataclass(frozen=True)
class Addresses:
    """HOST:PORT of each listener, with the ports that the system chose in place of 0."""

    grpc: str
    metrics: str
    http: str | None = None

    def listed(self) -> dict[str, str]:
        return {name: address for name, address in vars(self).items() if address is not None}


def serve(
    paths: Mapping[str, Path], settings: Settings, on_ready: Callable[[Addresses], None]
) -> None:
    """Serve until SIGINT or SIGTERM, and reload on SIGHUP."""

    async def until_signal() -> None:
        loop, stop, reload = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, stop.set)
        loop.add_signal_handler(signal.SIGHUP, reload.set)
        async with running(paths, settings) as (addresses, models):
            gc.collect()  # A frozen cycle would keep a replaced model in memory.
            gc.freeze()
            gc.set_threshold(_GC_THRESHOLD)
            on_ready(addresses)
            reloading = asyncio.create_task(_reload_on(reload, models))
            await stop.wait()
            reloading.cancel()

    if sys.platform == "win32":
        raise GuardError("the server needs Linux or macOS; run it under WSL or in a container")
    _stop_preempting()
    sys.setswitchinterval(_SWITCH_SECONDS)
    warnings.filterwarnings("ignore", module=r"PIL\.")  # They would quote clients' files.
    with logging_as_json():
        event_loop.run(until_signal())


@contextlib.asynccontextmanager
async def running(
    paths: Mapping[str, Path], settings: Settings
) -> AsyncIterator[tuple[Addresses, Models]]:
    """Run the server inside the block. On leaving it, accepted requests are answered first.

    This needs the loop of `event_loop.run`.
    """
    host = settings.host.strip("[]")
    max_bytes = settings.max_message_mb << 20
    _check_listeners(host, settings)
    has_rest_upstream = settings.upstream is not None and settings.upstream.is_rest
    connections = connections_for_each(1 + (settings.http_port is not None) + has_rest_upstream)
    async with contextlib.AsyncExitStack() as stack:
        upstream = None
        if settings.upstream is not None:
            upstream = _open_upstream(settings.upstream, max_bytes, connections)
            stack.push_async_callback(upstream.close)

        metrics = Metrics([*paths, UNKNOWN_MODEL])
        registry = CollectorRegistry()
        registry.register(metrics)
        capture = None
        if settings.capture is not None:
            registry.register(capture := Capture(settings.capture, list(paths)))
            stack.enter_context(capture.running())
        policy = Policy(settings.actions, list(paths), upstream, settings.models.probe_headers)

        arena.share(import_onnxruntime())
        given = settings.max_memory_mb
        memory = Memory(container_limit() if given is None else given << 20)
        for backlog in policy.backlogs:
            stack.enter_context(backlog.running(memory.limit))
        models = Models(paths, settings.models, metrics, policy, memory, upstream, capture)
        stack.push_async_callback(models.close)
        if upstream is not None:
            _in_background(stack, upstream.watch(models.upstream_changed))
        await models.load()
        if given is not None:
            memory.check_start()
        max_bytes = min(max_bytes, memory.largest_request())
        _in_background(stack, models.keep_probing())
        _in_background(stack, memory.keep_measuring(lambda: models.is_loading))
        watching = asyncio.create_task(models.keep_watching())
        stack.callback(watching.cancel)

        in_flight = InFlightLimit(settings.max_in_flight)
        service = Service(models, metrics, in_flight, memory, upstream, bool(policy.backlogs))
        lookups = Lookups(models, upstream)
        listening = listen(host, settings.metrics_port, "--metrics-port")
        heartbeat = event_loop.Heartbeat()
        _in_background(stack, heartbeat.keep_beating())
        metrics_port = stack.enter_context(
            exporting(listening, registry, heartbeat.is_live, lambda: lookups.ready)
        )
        http = None
        if settings.http_port is not None:
            from guard.server.http.listener import HttpListener  # Others need not load aiohttp.

            rest = HttpListener(service, lookups, max_bytes, max_connections=connections)
            http = address_of(host, await rest.start(host, settings.http_port, settings.tls))
            stack.push_async_callback(rest.stop, _FLUSH_SECONDS)
        grpc = GrpcListener(service, lookups, max_bytes, connections)
        port = grpc.start(host, settings.port, settings.tls)
        _in_background(stack, grpc.keep_dropping())

        lookups.listening = True
        addresses = Addresses(address_of(host, port), address_of(host, metrics_port), http)
        log.info("listening", extra={**addresses.listed(), "connections": connections})
        try:
            yield addresses, models
        finally:
            log.info("stopping")
            lookups.stopping = True
            watching.cancel()
            await asyncio.sleep(settings.drain_seconds)
            grpc.stop_reading()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(in_flight.close(), _GRACE_SECONDS)
            await grpc.stop(_FLUSH_SECONDS)
            answered = sum(model.requests["OK"] for model in metrics.models.values())
            log.info("stopped", extra={"answered": answered})


async def _reload_on(asked: asyncio.Event, models: Models) -> None:
    """Reload whenever `asked` is set. All the signals that come during a reload cause one more."""
    while await asked.wait():
        asked.clear()
        await models.reload()


def _check_listeners(host: str, settings: Settings) -> None:
    """Refuse bad certificates and busy ports before the long work of loading."""
    if settings.tls is not None:
        settings.tls.for_server()
    check_free(host, settings.metrics_port, "--metrics-port")
    check_free(host, settings.port, "--port")
    if settings.http_port is not None:
        check_free(host, settings.http_port, "--http-port")


def _open_upstream(settings: UpstreamSettings, max_bytes: int, connections: int) -> Upstream:
    if not settings.is_rest:
        return GrpcUpstream(settings, max_bytes)
    from guard.server.http.upstream import RestUpstream

    return RestUpstream(settings, max_bytes, max_connections=connections)


def _stop_preempting() -> None:
    """Use Linux's batch scheduling policy, so that a thread that wakes does not preempt another.

    gRPC's threads wake each other for every message, so letting each finish its turn saves CPU. The
    process's share of the CPU does not change.
    """
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _in_background(stack: contextlib.AsyncExitStack, work: Coroutine[None, None, None]) -> None:
    stack.callback(asyncio.create_task(work).cancel)
