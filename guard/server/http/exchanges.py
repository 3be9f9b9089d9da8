"""An inference request over REST, in either protocol."""

import time

from aiohttp import web

from guard.errors import GuardError
from guard.parsing import parse_number
from guard.protocol import rest, rest_v1
from guard.protocol.values import InferReply, InferRequest
from guard.server.core.memory import Claim
from guard.server.core.service import Service
from guard.server.http.bodies import claim_for_json, read_body
from guard.server.http.calls import from_http, header_length, headers_of, to_http

_TRITON_TIMEOUT = "timeout"  # A parameter, in microseconds.
_ENVOY_TIMEOUT = "x-envoy-expected-rq-timeout-ms"


class RestExchange:
    """The Open Inference Protocol."""

    def __init__(
        self, service: Service, http: web.BaseRequest, name: str, version: str, max_bytes: int
    ) -> None:
        self.model_name = name
        self.deadline: float | None = None
        self._service = service
        self._http = http
        self._version = version
        self._max_bytes = max_bytes

    async def read(self, claim: Claim) -> InferRequest:
        start = time.monotonic()
        request = self._decode(await read_body(self._http, claim, self._max_bytes), claim)
        if (seconds := self._timeout(request)) is not None:
            request.deadline = start + seconds
        if self._service.upstream is not None:
            request.headers = from_http(self._http.headers.items())
        return request

    def write(self, request: InferRequest, reply: InferReply) -> web.Response:
        body = self._encode(request, reply)
        headers = headers_of(body) + to_http([*reply.headers, *reply.trailers])
        return web.Response(body=body.content, headers=headers)

    def _decode(self, content: bytes, claim: Claim) -> InferRequest:
        length = header_length(self._http.headers.get(rest.HEADER_LENGTH))
        claim_for_json(claim, content, length or len(content))
        return rest.decode_request(self.model_name, self._version, rest.Body(content, length))

    def _encode(self, request: InferRequest, reply: InferReply) -> rest.Body:
        return rest.encode_reply(reply, request)

    def _timeout(self, request: InferRequest) -> float | None:
        """HTTP has no deadlines of its own. 0 means none, to Triton and to Envoy."""
        microseconds = request.parameters.get(_TRITON_TIMEOUT)
        if type(microseconds) is int and 0 < microseconds < 1 << 46:
            return microseconds / 1e6
        if _ENVOY_TIMEOUT not in self._http.headers:
            return None
        milliseconds = parse_number(self._http.headers[_ENVOY_TIMEOUT]) or 0
        return milliseconds / 1e3 if 0 < milliseconds < 1 << 36 else None


class V1Exchange(RestExchange):
    """`:predict`"""

    def _decode(self, content: bytes, claim: Claim) -> InferRequest:
        claim_for_json(claim, content, len(content))
        served = self._service.models.by_name.get(self.model_name)
        model = None if served is None else served.manifest.model
        request = rest_v1.decode_request(self.model_name, self._version, content, model)
        upstream = self._service.upstream
        if not request.inputs and (upstream is None or not upstream.speaks_v1):
            self._service.models.find(self.model_name)
            raise GuardError(f"expected a list of rows as {rest_v1.INSTANCES!r}, got none")
        return request

    def _encode(self, request: InferRequest, reply: InferReply) -> rest.Body:
        return rest.Body(rest_v1.encode_reply(reply))
