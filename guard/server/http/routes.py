"""REST's paths, and their answers."""

import re
from collections.abc import Awaitable, Callable
from functools import lru_cache, partial
from typing import Any, TypeAlias
from urllib.parse import unquote

from aiohttp import web

from guard.errors import UnreadError, UpstreamError, quote
from guard.protocol.infer_types import MODEL_VERSION, Headers
from guard.protocol.json_writing import Outgoing, write_json
from guard.protocol.rest import BINARY_EXTENSION
from guard.server.core.failures import details
from guard.server.core.lookups import Lookups
from guard.server.core.memory import Claim
from guard.server.core.service import Service
from guard.server.core.upstream import Lookup
from guard.server.http.bodies import measure, read_body, send, waits_for_continue
from guard.server.http.exchanges import Reply, RestExchange, V1Exchange
from guard.server.http.headers import envoy_seconds, from_http, status_of
from guard.server.http.upstream import RestUpstream

# A handler is given the request, its claim, and the name and the version in its path.
_Handler: TypeAlias = Callable[[web.BaseRequest, Claim, str, str], Awaitable[Reply]]

_NAME = r"/models/(?P<name>[^/]+?)"
_VERSION = r"(?:/versions/(?P<version>[^/:]+))?"
_MODEL = _NAME + _VERSION
_NOT_READY = 503
_KNOWN_PATHS = 256


class Routes:
    """Answers each REST request by its path. `is_crowded` says that callers wait to connect."""

    def __init__(
        self, service: Service, lookups: Lookups, max_bytes: int, is_crowded: Callable[[], bool]
    ) -> None:
        self._is_crowded = is_crowded
        self._route = lru_cache(_KNOWN_PATHS)(self._find_route)
        self._service = service
        self._lookups = lookups
        self._max_bytes = max_bytes
        v2, v1 = partial(self._infer, RestExchange), partial(self._infer, V1Exchange)
        self._inferring = (v2, v1)
        routes: list[tuple[str, str, _Handler]] = [
            ("POST", f"/v2{_MODEL}/infer", v2),
            ("POST", f"/v1{_MODEL}(?::|%3[Aa])predict", v1),
            ("GET", "/v2/health/live", partial(self._look_up, "ServerLive")),
            ("GET", "/v2/health/ready", partial(self._look_up, "ServerReady")),
            ("GET", "/v2", partial(self._look_up, "ServerMetadata")),
            ("GET", f"/v2{_MODEL}", partial(self._look_up, "ModelMetadata")),
            ("GET", f"/v2{_MODEL}/ready", partial(self._look_up, "ModelReady")),
            ("GET", f"/v2{_MODEL}/config", partial(self._look_up, "ModelConfig")),
            ("POST", "/v2/repository/index", partial(self._look_up, "RepositoryIndex")),
            ("GET", "/v1/models", self._v1_models),
            ("GET", rf"/v1/models/(?P<name>[^/:]+){_VERSION}", self._v1_ready),
            ("GET", "", partial(_fixed, _json({"status": "alive"}))),
        ]
        if isinstance(service.upstream, RestUpstream):
            for action in ("load", "unload"):
                load = partial(self._load, service.upstream, action)
                routes.append(("POST", f"/v2/repository{_NAME}/{action}", load))
        self._routes = [(verb, re.compile(f"{path}/?"), each) for verb, path, each in routes]

    async def answer(self, request: web.BaseRequest) -> web.StreamResponse:
        """Answer one request. Its memory stays claimed until its reply has left the process."""
        handler, name, version = self._route(request.method, request.raw_path.partition("?")[0])
        claim = Claim(self._service.memory)
        try:
            close = False
            try:
                reply = await handler(request, claim, name, version)
                body = await measure(reply.body)
            except Exception as error:
                reply = _failure(error)
                body = await measure(reply.body)
                close = isinstance(error, UnreadError)
            # A caller who still waits to send its body may send another request in its place.
            close = close or self._is_crowded() or waits_for_continue(request)
            return await send(request, reply.status, reply.headers, body, close=close)
        finally:
            claim.release()

    def refusal(self, target: str, timeout: str) -> bytes | None:
        """The body of a 429 if a POST with this timeout in its header would be late, or None."""
        handler, name, _ = self._route("POST", target.partition("?")[0])
        if handler not in self._inferring or (seconds := envoy_seconds(timeout)) is None:
            return None
        refusal = self._service.shed(name, seconds)
        return None if refusal is None else write_json({"error": refusal})

    def _find_route(self, method: str, path: str) -> tuple[_Handler, str, str]:
        for verb, pattern, handler in self._routes:
            if (found := pattern.fullmatch(path)) is None:
                continue
            if verb != ("GET" if method == "HEAD" else method):
                refusal = {"error": f"expected {verb}, got {quote(method)}"}
                return partial(_fixed, _json(refusal, 405, [("Allow", verb)])), "", ""
            parts = found.groupdict()
            return handler, unquote(parts.get("name") or ""), unquote(parts.get("version") or "")
        refusal = {"error": f"there is no path {quote(path)}; see /v2/models/NAME/infer"}
        return partial(_fixed, _json(refusal, 404)), "", ""

    def _infer(
        self,
        exchange: type[RestExchange],
        request: web.BaseRequest,
        claim: Claim,
        name: str,
        version: str,
    ) -> Awaitable[Reply]:
        own = exchange(self._service, request, name, version, self._max_bytes)
        return self._service.infer(own, claim)

    async def _look_up(
        self, method: str, request: web.BaseRequest, _: Claim, name: str, version: str
    ) -> Reply:
        fields = await self._fields(method, request, name, version)
        match method:
            case "ServerReady" | "ModelReady":
                fields = {"name": name, **fields} if name else fields
                return _json(fields, 200 if fields.get("ready") else _NOT_READY)
            case "ServerMetadata":  # We take binary data, whatever an upstream does.
                extensions = [*(fields.get("extensions") or ()), BINARY_EXTENSION]
                return _json({**fields, "extensions": list(dict.fromkeys(extensions))})
            case "ModelConfig":
                return _json(fields["config"])
            case "RepositoryIndex":
                return _json(fields["models"])
        return _json(fields)

    async def _v1_models(self, request: web.BaseRequest, *_: object) -> Reply:
        models = (await self._fields("RepositoryIndex", request))["models"]
        return _json({"models": list(dict.fromkeys(model["name"] for model in models))})

    async def _v1_ready(self, request: web.BaseRequest, _: Claim, name: str, version: str) -> Reply:
        """A model's readiness in v1, under KServe's keys and TensorFlow Serving's."""
        ready = bool((await self._fields("ModelReady", request, name, version)).get("ready"))
        status: dict[str, Any] = {"state": "AVAILABLE" if ready else "LOADING"}
        if version or self._service.upstream is None:
            status["version"] = version or MODEL_VERSION
        status["status"] = {"error_code": "OK", "error_message": ""}
        fields = {"name": name, "ready": ready, "model_version_status": [status]}
        return _json(fields, 200 if ready else _NOT_READY)

    async def _load(
        self,
        upstream: RestUpstream,
        action: str,
        request: web.BaseRequest,
        claim: Claim,
        name: str,
        _: str,
    ) -> Reply:
        with self._service.models.controlling():
            body = await read_body(request, claim, self._max_bytes)
            reply = await upstream.load(action, name, body, from_http(request.headers.items()))
        return Reply(Outgoing(reply))

    def _fields(
        self, method: str, request: web.BaseRequest, name: str = "", version: str = ""
    ) -> Awaitable[dict[str, Any]]:
        headers = from_http(request.headers.items())
        return self._lookups.answer(Lookup(method, name, version, None, headers))


def _json(value: Any, status: int = 200, headers: Headers = ()) -> Reply:
    return Reply(Outgoing(write_json(value)), status, headers)


async def _fixed(reply: Reply, *_: object) -> Reply:
    return reply


def _failure(error: Exception) -> Reply:
    """The reply for an error: `{"error": ...}`, or a REST upstream's own body as it came."""
    if not isinstance(error, UpstreamError):
        return _json({"error": details(error)}, status_of(error))
    body = write_json({"error": details(error)}) if error.http is None else error.http[1]
    return Reply(Outgoing(body), status_of(error), [*error.headers, *error.trailers])
