"""REST by the standard library, and a mock upstream that speaks it."""

import http.client
import json
import socket
import threading
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

REST = ["--http-port", 0]
INFER = "/v2/models/linear/infer"
PREDICT = "/v1/models/linear:predict"


def send(address, path, body=None, headers=(), timeout=30):
    """The status and the JSON. A body that is no bytes is sent as JSON."""
    if body is not None and not isinstance(body, bytes):
        body = json.dumps(body).encode()
        headers = {"Content-Type": "application/json", **dict(headers)}
    with closing(http.client.HTTPConnection(address, timeout=timeout)) as connection:
        connection.request("GET" if body is None else "POST", path, body, dict(headers))
        reply = connection.getresponse()
        return reply.status, json.loads(reply.read())


def v2_body(x, outputs=(), **fields):
    tensor = {"name": "x", "datatype": "FP32", "shape": list(x.shape), "data": x.ravel().tolist()}
    named = {"outputs": [{"name": name} for name in outputs]} if outputs else {}
    return {"inputs": [tensor], **named, **fields}


def outputs_of(document):
    return {t["name"]: np.reshape(t["data"], t["shape"]) for t in document["outputs"]}


class MockRestUpstream:
    """It answers v2 in JSON alone, and v1. Tests may change it while it runs."""

    def __init__(self, scores):
        self.scores, self.versions = scores, {}
        self.routed_to = self.before_reply = lambda request: None
        self.calls = []  # Each one's path, headers and body. Probes of v2 are left out.

    def answer(self, path, headers, body):
        if not path.endswith(("/infer", ":predict")):
            return (200, {"extensions": []}) if path == "/v2" else (404, {"error": "no such path"})
        request = json.loads(body)
        if request.get("id") != "guard-probe":
            self.calls.append((path, headers, body))
        if (refusal := self.before_reply(request)) is not None:
            return refusal
        if path.endswith(":predict"):
            return 200, {
                "predictions": self.scores(np.float32(request["instances"])).tolist(),
                "a": 1,
            }
        tensor, stated = request["inputs"][0], self.routed_to(request)
        y = self.versions.get(stated, self.scores)(
            np.float32(tensor["data"]).reshape(tensor["shape"])
        )
        output = {"name": "y", "datatype": "FP32", "shape": y.shape, "data": y.tolist()}
        return 200, {"model_name": "linear", "model_version": stated, "outputs": [output], "a": 1}

    @contextmanager
    def listening(self, port=0, context=None):
        mock, connections = self, []

        class Handler(BaseHTTPRequestHandler):
            protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

            def setup(self):
                connections.append(self.request)
                super().setup()

            def do_POST(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status, document = mock.answer(self.path, dict(self.headers), body)
                content = json.dumps(document).encode()
                self.send_response_only(status)
                self.send_header("Content-Length", len(content))
                self.send_header("Set-Cookie", "theirs=1")
                self.end_headers()
                self.wfile.write(content)

            do_GET = do_POST

        class Server(ThreadingHTTPServer):
            request_queue_size, block_on_close = 256, False

            def handle_error(self, *_):
                pass

        with Server(("127.0.0.1", port), Handler) as server:
            if context is not None:
                server.socket = context.wrap_socket(server.socket, server_side=True)
            self.address = f"http{'s' if context else ''}://127.0.0.1:{server.server_port}"
            threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
            try:
                yield self
            finally:
                server.shutdown()
                for connection in connections:
                    with suppress(OSError):
                        connection.shutdown(socket.SHUT_RDWR)
