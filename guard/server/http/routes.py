"""REST's paths, and their answers."""

import re
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeAlias
from urllib.parse import unquote

from aiohttp import web

from guard.errors import UnreadError, UpstreamError, quote
from guard.protocol.json_values import write_json
from guard.protocol.rest import BINARY_EXTENSION
from guard.server.core.failures import details
from guard.server.core.lookups import Lookups
from guard.server.core.memory import Claim
from guard.server.core.service import Service
from guard.server.core.upstream import Lookup
from guard.server.http.bodies import read_body
from guard.server.http.calls import JSON, from_http, status_of, to_http
from guard.server.http.exchanges import RestExchange, V1Exchange
from guard.server.http.upstream import RestUpstream

_Handler: TypeAlias = Callable[[web.BaseRequest, str, str], Awaitable[web.Response]]

_NAME = r"/models/(?P<name>[^/]+?)"
_MODEL = rf"{_NAME}(?:/versions/(?P<version>[^/:]+))?"
_NOT_READY = 503


class Routes:
    def __init__(self, service: Service, lookups: Lookups, max_bytes: int) -> None:
        self._service = service
        self._lookups = lookups
        self._max_bytes = max_bytes
        routes: list[tuple[str, str, _Handler]] = [
            ("POST", f"/v2{_MODEL}/infer", partial(self._infer, RestExchange)),
            ("POST", f"/v1{_MODEL}(?::|%3[Aa])predict", partial(self._infer, V1Exchange)),
            ("GET", "/v2/health/live", partial(self._look_up, "ServerLive")),
            ("GET", "/v2/health/ready", partial(self._look_up, "ServerReady")),
            ("GET", "/v2", partial(self._look_up, "ServerMetadata")),
            ("GET", f"/v2{_MODEL}", partial(self._look_up, "ModelMetadata")),
            ("GET", f"/v2{_MODEL}/ready", partial(self._look_up, "ModelReady")),
            ("GET", f"/v2{_MODEL}/config", partial(self._look_up, "ModelConfig")),
            ("POST", "/v2/repository/index", partial(self._look_up, "RepositoryIndex")),
            ("GET", "/v1/models", self._v1_models),
            ("GET", r"/v1/models/(?P<name>[^/:]+)", self._v1_ready),
            ("GET", "", self._v1_live),
        ]
        if isinstance(service.upstream, RestUpstream):
            for action in ("load", "unload"):
                load = partial(self._load, service.upstream, action)
                routes.append(("POST", f"/v2/repository{_NAME}/{action}", load))
        self._routes = [(verb, re.compile(f"{path}/?"), each) for verb, path, each in routes]

    async def answer(self, request: web.BaseRequest) -> web.Response:
        path = request.raw_path.partition("?")[0]
        method = "GET" if request.method == "HEAD" else request.method
        for verb, pattern, handler in self._routes:
            if (found := pattern.fullmatch(path)) is None:
                continue
            if method != verb:
                refusal = {"error": f"expected {verb}, got {quote(request.method)}"}
                return _json(refusal, 405, [("Allow", verb)])
            parts = found.groupdict()
            name = unquote(parts.get("name") or "")
            try:
                return await handler(request, name, unquote(parts.get("version") or ""))
            except Exception as error:
                return _failure(error)
        return _json({"error": f"there is no path {quote(path)}; see /v2/models/NAME/infer"}, 404)

    async def _infer(
        self, exchange: type[RestExchange], request: web.BaseRequest, name: str, version: str
    ) -> web.Response:
        claim = Claim(self._service.memory)
        try:
            own = exchange(self._service, request, name, version, self._max_bytes)
            return await self._service.infer(own, claim)
        finally:
            claim.release()

    async def _look_up(
        self, method: str, request: web.BaseRequest, name: str, version: str
    ) -> web.Response:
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

    async def _v1_live(self, *_: object) -> web.Response:
        return _json({"status": "alive"})

    async def _v1_models(self, request: web.BaseRequest, *_: str) -> web.Response:
        models = (await self._fields("RepositoryIndex", request))["models"]
        return _json({"models": list(dict.fromkeys(model["name"] for model in models))})

    async def _v1_ready(self, request: web.BaseRequest, name: str, _: str) -> web.Response:
        """With KServe's keys, and TensorFlow Serving's."""
        ready = bool((await self._fields("ModelReady", request, name)).get("ready"))
        status = {"state": "AVAILABLE" if ready else "LOADING"}
        fields = {"name": name, "ready": ready, "model_version_status": [status]}
        return _json(fields, 200 if ready else _NOT_READY)

    async def _load(
        self, upstream: RestUpstream, action: str, request: web.BaseRequest, name: str, _: str
    ) -> web.Response:
        claim = Claim(self._service.memory)
        try:
            with self._service.models.controlling():
                body = await read_body(request, claim, self._max_bytes)
                reply = await upstream.load(action, name, body, from_http(request.headers.items()))
        finally:
            claim.release()
        return web.Response(body=reply, content_type=JSON)

    def _fields(
        self, method: str, request: web.BaseRequest, name: str = "", version: str = ""
    ) -> Awaitable[dict[str, Any]]:
        headers = from_http(request.headers.items())
        return self._lookups.answer(Lookup(method, name, version, None, headers))


def _json(value: Any, status: int = 200, headers: Any = None) -> web.Response:
    return web.Response(body=write_json(value), status=status, headers=headers, content_type=JSON)


def _failure(error: Exception) -> web.Response:
    """A REST upstream's own body is passed on as it came."""
    if not isinstance(error, UpstreamError):
        response = _json({"error": details(error)}, status_of(error))
        if isinstance(error, UnreadError):
            response.force_close()
        return response
    body = write_json({"error": details(error)}) if error.http is None else error.http[1]
    headers = to_http([*error.headers, *error.trailers])
    return web.Response(body=body, status=status_of(error), headers=headers, content_type=JSON)
