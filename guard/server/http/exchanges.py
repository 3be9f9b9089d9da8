"""An inference request over REST, in either protocol."""

import re
import time
from typing import NamedTuple

from aiohttp import web

from guard.bundle.manifest import ModelSpec
from guard.errors import GuardError, printable
from guard.protocol import rest, rest_v1
from guard.protocol.infer_types import Headers, InferReply, InferRequest
from guard.protocol.json_writing import Outgoing
from guard.rows.images import sent_suffix
from guard.server.core.memory import Claim
from guard.server.core.service import Service
from guard.server.http.bodies import read_body
from guard.server.http.headers import ENVOY_TIMEOUT, envoy_seconds, from_http, header_length
from guard.server.http.upstream import RestUpstream

_TRITON_TIMEOUT = "timeout"  # A parameter, in microseconds.
_REQUEST_ID = "X-Request-Id"  # For a body that has no room for one.
_REPLY_COPIES = 2  # Its tensors, and the arrays that are written from them.
_IMAGE_STARTS = (b"\x89PNG", b"\xff\xd8", b"RIFF")
_DROPPED_BY_CURL = b"\0\r\n"  # With -d. Every whole image file holds one of these bytes.
_FILE_NAME = re.compile(rb"[^\0-\x1f]{1,1024}\.(?:png|jpe?g|webp)", re.IGNORECASE)


class Reply(NamedTuple):
    body: Outgoing
    status: int = 200
    headers: Headers = ()


class RestExchange:
    """The `Exchange` of one request in the Open Inference Protocol.

    HTTP has no deadlines of its own. The deadline is the earlier of Envoy's header
    `x-envoy-expected-rq-timeout-ms` and Triton's parameter `timeout`, and to both, 0 means none.
    Only the header lets an overloaded server refuse before it reads the body.
    """

    def __init__(
        self, service: Service, http: web.BaseRequest, name: str, version: str, max_bytes: int
    ) -> None:
        self.model_name = name
        self.deadline: float | None = None
        self._start = time.monotonic()
        text = http.headers.get(ENVOY_TIMEOUT)
        if text is not None and (seconds := envoy_seconds(text)) is not None:
            self.deadline = self._start + seconds
        self._service = service
        self._http = http
        self._version = version
        self._max_bytes = max_bytes
        self._passes_on = service.upstream is not None

    async def read(self, claim: Claim) -> InferRequest:
        self._claim = claim
        if not self._passes_on:
            self._service.models.find(self.model_name)
        request = await self._decode(await read_body(self._http, claim, self._max_bytes), claim)
        request.deadline = self.deadline
        microseconds = request.parameters.get(_TRITON_TIMEOUT)
        if type(microseconds) is int and 0 < microseconds < 1 << 46:
            own = self._start + microseconds / 1e6
            request.deadline = min(own, self.deadline or own)
        if self._service.reads_headers:
            request.headers = from_http(self._http.headers.items())
        return request

    def write(self, request: InferRequest, reply: InferReply) -> Reply:
        body = self._encode(request, reply)
        # The reply of a REST upstream was claimed as it came.
        if not isinstance(self._service.upstream, RestUpstream):
            if isinstance(body.json, bytes):
                size = len(body.json) + sum(map(len, body.binary))
            else:
                size = sum(_REPLY_COPIES * len(t.raw()) + t.array_bytes() for t in reply.outputs)
            self._claim.grow_to(size)
            self._claim.keep_only(size)
        return Reply(body, headers=[*reply.headers, *reply.trailers])

    async def _decode(self, content: bytes, claim: Claim) -> InferRequest:
        name, version = self.model_name, self._version
        headers = self._http.headers
        length = header_length(headers.get(rest.HEADER_LENGTH))
        if length is None:
            self._check_upload(content)
        is_image = headers.get("Content-Type", "")[:6].lower() == "image/"
        if is_image or (length is None and sent_suffix(content)):  # curl calls any body a form.
            self._service.models.find(name)
            identity = printable(headers.get(_REQUEST_ID, ""))
            return rest.decode_image_request(name, version, content, identity)
        if length != 0:
            body = rest.Body(content, length)
            return await rest.decode_request(
                name, version, body, claim.add, passes_on=self._passes_on
            )
        upstream = self._service.upstream
        if not isinstance(upstream, RestUpstream) or upstream.speaks_v1:
            self._service.models.find(name)  # No other upstream could tell what the bytes are.
        return rest.decode_raw_request(name, version, content, self._model())

    def _check_upload(self, content: bytes) -> None:
        """Refuse the usual wrong ways to send a file, none of which gives JSON or an image."""
        if content.startswith(b"--"):
            mistake = "a multipart form, as curl -F sends"
        elif content.startswith(_IMAGE_STARTS) and not any(b in content for b in _DROPPED_BY_CURL):
            mistake = "an image that has lost bytes, as it does with curl -d"
        elif content[:1] not in b"{[" and _FILE_NAME.fullmatch(content):
            mistake = "a file's name, as curl sends without the @"
        else:
            return
        raise GuardError(f"the body is {mistake}; {self._how_to_upload()}")

    def _how_to_upload(self) -> str:
        path = f"/v2/models/{printable(self.model_name)}/infer"
        return f"send the file itself as the body, with curl --data-binary @FILE to {path}"

    def _encode(self, request: InferRequest, reply: InferReply) -> Outgoing:
        return rest.write_reply(reply, request)

    def _model(self) -> ModelSpec | None:
        served = self._service.models.by_name.get(self.model_name)
        return None if served is None else served.manifest.model


class V1Exchange(RestExchange):
    """The `Exchange` of one request to v1's `:predict`."""

    async def _decode(self, content: bytes, claim: Claim) -> InferRequest:
        name, served = self.model_name, self._service.models.by_name.get(self.model_name)
        self._check_upload(content)
        if sent_suffix(content):
            raise GuardError(
                'the body is an image, and v1 takes only JSON, as {"instances": [{"b64": "..."}]}; '
                f"or {self._how_to_upload()}"
            )
        request = await rest_v1.decode_request(
            name,
            self._version,
            content,
            self._model(),
            claim.add,
            passes_on=self._passes_on,
            takes_images=served is not None and served.images.is_taken,
            records=None if served is None else served.runner.inputs.records,
        )
        upstream = self._service.upstream
        if not request.inputs and (upstream is None or not upstream.speaks_v1):
            self._service.models.find(name)
            raise GuardError(
                f"expected a list of rows as {rest_v1.INSTANCES!r}, or the inputs by name as "
                f"{rest_v1.INPUTS!r}, got neither; put even a single row in a list"
            )
        return request

    def _encode(self, request: InferRequest, reply: InferReply) -> Outgoing:
        return rest_v1.write_reply(reply, request)
