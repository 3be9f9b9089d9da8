"""An upstream over REST, in the Open Inference Protocol or in v1.

Binary data goes to an upstream that lists that extension, and JSON to any other. A path in the
upstream's address is put before each of the protocol's paths.
"""

import asyncio
import contextlib
import ssl
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import quote as percent_encode

import aiohttp
from yarl import URL

from guard.errors import GuardError, OverloadedError, UpstreamError, one_line, quote
from guard.protocol import rest, rest_v1
from guard.protocol.description import Fields
from guard.protocol.infer_types import Headers, InferReply, InferRequest, Reserve, reserve_nothing
from guard.protocol.json_reading import PIECE_BYTES, parse_json
from guard.protocol.json_writing import Outgoing
from guard.server.core.upstream import Lookup, malformed
from guard.server.http.bodies import measure
from guard.server.http.headers import code_of, from_http, header_length, to_http
from guard.server.settings import UpstreamSettings
from guard.tls import Tls

_WATCH_SECONDS = 0.5
_CONNECT_SECONDS = 5
_KEEP_ALIVE_SECONDS = 1.5  # Under any server's, so that none closes a connection as we use it.
_MAX_DETAILS = 2000
_REPLY_COPIES = 2  # As it comes, and joined.


class _Response(NamedTuple):
    body: rest.Body
    headers: Headers


class RestUpstream:
    """The `Upstream` at an http:// or https:// address."""

    def __init__(
        self, settings: UpstreamSettings, max_message_bytes: int, *, max_connections: int
    ) -> None:
        self.speaks_v1 = settings.protocol == "v1"
        self._base = URL(settings.address)
        self._server_name = settings.server_name
        self._max_bytes = max_message_bytes
        self._binary: bool | None = None  # Whether it lists that extension, once it has said.
        self._lost = False  # A call could not connect.
        connector = aiohttp.TCPConnector(
            limit=max_connections,
            keepalive_timeout=_KEEP_ALIVE_SECONDS,
            ssl=(settings.tls or Tls())._ssl_context(ssl.Purpose.SERVER_AUTH),
        )
        # One caller's cookies must not reach another's request.
        self._session = aiohttp.ClientSession(
            connector=connector,
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"Accept-Encoding": "identity"},
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
        )

    async def infer(self, request: InferRequest, *, typed: bool = False) -> InferReply:
        model = _model_path(request.model_name, request.model_version)
        if self.speaks_v1:
            path = f"/v1{model}:predict"
            forms = rest_v1.write_request(request)
        else:
            path = f"/v2{model}/infer"
            forms = [rest.write_request(request, not typed and await self._takes_binary(request))]
        for body in forms:
            try:
                seconds, headers = request.seconds_left(), request.headers
                response = await self._send("POST", path, body, seconds, headers, request.reserve)
                break
            except UpstreamError as error:
                if error.code != "INVALID_ARGUMENT" or body is forms[-1]:
                    raise
        try:
            if self.speaks_v1:
                reply = await rest_v1.decode_reply(request, response.body.content)
            else:
                reply = await rest.decode_reply(response.body, request.reserve)
        except OverloadedError:
            raise
        except GuardError as error:
            raise malformed(error) from error
        reply.headers = response.headers
        return reply

    async def look_up(self, lookup: Lookup) -> Fields:
        verb, path = self._route(lookup)
        body = Outgoing(b"{}" if verb == "POST" else b"")
        try:
            response = await self._send(verb, path, body, lookup.seconds, lookup.headers)
        except UpstreamError as error:
            if error.http is None:
                raise
            if lookup.method.endswith("Ready") and error.http[0] in (400, 503):
                return {"ready": False}
            # A path that it lacks and a model that it lacks look alike.
            if lookup.method in ("ModelConfig", "RepositoryIndex") and error.code == "NOT_FOUND":
                error.code = "UNIMPLEMENTED"
            raise
        if lookup.method.endswith("Ready"):
            return {"ready": True}
        try:
            value = parse_json(response.body.content)
        except GuardError as error:
            raise malformed(error) from error
        key = {"ModelConfig": "config", "RepositoryIndex": "models"}.get(lookup.method)
        fields = value if key is None else {key: value}
        if not isinstance(fields, dict):
            raise malformed(GuardError("expected a JSON object"))
        return fields

    async def load(self, action: str, name: str, body: bytes, headers: Headers) -> bytes:
        """Call the repository extension's `load` or `unload`, and return the reply's body."""
        path = f"/v2/repository{_model_path(name, '')}/{action}"
        return (await self._send("POST", path, Outgoing(body), None, headers)).body.content

    async def watch(self, on_change: Callable[[bool], None]) -> None:
        """Keep trying a bare connection, since HTTP holds none open. That fills no access log."""
        connected = False
        while True:
            was_lost, self._lost = self._lost, False
            accepts = await self._accepts()
            if accepts != connected or (accepts and was_lost):
                self._binary = None
                on_change(connected := accepts)
            await asyncio.sleep(_WATCH_SECONDS)

    async def close(self) -> None:
        await self._session.close()

    def _route(self, lookup: Lookup) -> tuple[str, str]:
        model = _model_path(lookup.name, lookup.version) if lookup.name else ""
        if self.speaks_v1:
            if lookup.method != "ModelReady":
                raise UpstreamError("UNIMPLEMENTED", f"a v1 upstream has no {lookup.method}")
            return "GET", f"/v1{model}"
        return {
            "ServerReady": ("GET", "/v2/health/ready"),
            "ServerMetadata": ("GET", "/v2"),
            "RepositoryIndex": ("POST", "/v2/repository/index"),
            "ModelReady": ("GET", f"/v2{model}/ready"),
            "ModelMetadata": ("GET", f"/v2{model}"),
            "ModelConfig": ("GET", f"/v2{model}/config"),
        }[lookup.method]

    async def _takes_binary(self, request: InferRequest) -> bool:
        """Whether the upstream lists the binary extension. It is asked again after a reconnect."""
        if self._binary is None:
            lookup = Lookup("ServerMetadata", "", "", request.seconds_left(), request.headers)
            try:
                extensions = (await self.look_up(lookup)).get("extensions")
                self._binary = isinstance(extensions, list) and rest.BINARY_EXTENSION in extensions
            except UpstreamError as error:
                if error.code in ("UNAVAILABLE", "DEADLINE_EXCEEDED"):
                    raise
                self._binary = False
        return bool(self._binary)

    async def _accepts(self) -> bool:
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                _, writer = await asyncio.open_connection(self._base.host, self._base.port)
        except (OSError, TimeoutError):
            return False
        writer.close()
        return True

    async def _send(
        self,
        verb: str,
        path: str,
        body: Outgoing,
        seconds: float | None,
        headers: Headers,
        reserve: Reserve = reserve_nothing,
    ) -> _Response:
        url = self._base.with_path(self._base.raw_path.rstrip("/") + path, encoded=True)
        options: dict[str, Any] = {
            "allow_redirects": False,
            "server_hostname": self._server_name,
        }
        try:
            async with asyncio.timeout(seconds):
                described, options["data"] = await measure(body)
                options["headers"] = described + to_http(headers)
                async with self._session.request(verb, url, **options) as reply:
                    content = await self._read(reply, reserve)
        except aiohttp.ClientError as error:
            self._lost |= isinstance(error, aiohttp.ClientConnectorError)
            cause = f"the upstream cannot be reached ({type(error).__name__}); retry it"
            raise UpstreamError("UNAVAILABLE", cause) from error
        except TimeoutError as error:
            raise UpstreamError(
                "DEADLINE_EXCEEDED", "the upstream did not answer in time"
            ) from error
        returned = from_http(reply.headers.items())
        if reply.status != 200:
            code = code_of(reply.status)
            raise UpstreamError(code, _message(content), returned, http=(reply.status, content))
        try:
            length = header_length(reply.headers.get(rest.HEADER_LENGTH))
        except GuardError as error:
            raise malformed(error) from error
        return _Response(rest.Body(content, length), returned)

    async def _read(self, reply: aiohttp.ClientResponse, reserve: Reserve) -> bytes:
        chunks = []
        size = 0
        async for chunk in reply.content.iter_any():
            chunks.append(chunk)
            size += len(chunk)
            if size > self._max_bytes:
                message = f"the upstream's reply is over {self._max_bytes} bytes; split the request"
                raise UpstreamError("RESOURCE_EXHAUSTED", message)
            reserve(_REPLY_COPIES * len(chunk))
        return b"".join(chunks)


def _model_path(name: str, version: str) -> str:
    """A model's part of a path.

    Servers decode a path before they route it, so a name with / is refused: it could reach a
    guarded model.
    """
    for part in (name, version or "1"):
        if part in ("", ".", "..") or "/" in part or not part.isprintable():
            raise GuardError(f"{quote(part)} cannot name a model or a version over REST")
    path = f"/models/{percent_encode(name, safe='')}"
    return f"{path}/versions/{percent_encode(version, safe='')}" if version else path


def _message(content: bytes) -> str:
    with contextlib.suppress(GuardError, KeyError, TypeError):
        return one_line(parse_json(content[:PIECE_BYTES])["error"])[:_MAX_DETAILS]
    return one_line(content[:_MAX_DETAILS].decode(errors="replace"))
