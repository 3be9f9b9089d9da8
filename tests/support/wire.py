"""Requests, and a mock upstream, both from tritonclient's messages and none of ours."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import numpy as np
from tritonclient.grpc import InferResult
from tritonclient.grpc import service_pb2 as pb
from tritonclient.utils import np_to_triton_dtype, serialize_byte_tensor

SERVICE = "inference.GRPCInferenceService"
UNLIMITED = [("grpc.max_receive_message_length", -1)]


def infer_request(x, model="linear", raw=True, outputs=(), **fields):
    tensor = {"name": "x", "datatype": "FP32", "shape": x.shape}
    if not raw:
        tensor["contents"] = {"fp32_contents": x.ravel().tolist()}
    return pb.ModelInferRequest(
        model_name=model,
        inputs=[tensor],
        outputs=[{"name": name} if isinstance(name, str) else name for name in outputs],
        raw_input_contents=[x.tobytes()] if raw else [],
        **fields,
    )


def call(address, request, method="ModelInfer", reply=pb.ModelInferResponse, **options):
    payload = request if isinstance(request, bytes) else request.SerializeToString()
    with grpc.insecure_channel(address, UNLIMITED) as channel:
        return reply.FromString(channel.unary_unary(f"/{SERVICE}/{method}")(payload, **options))


def infer(address, x, **fields):
    return InferResult(call(address, infer_request(x, **fields)))


def stream(address, requests, reply=pb.ModelStreamInferResponse):
    payloads = (r if isinstance(r, bytes) else r.SerializeToString() for r in requests)
    with grpc.insecure_channel(address) as channel:
        replies = channel.stream_stream(f"/{SERVICE}/ModelStreamInfer")(payloads, timeout=60)
        return list(map(reply.FromString, replies))


class MockUpstream:
    """It answers with `scores(x)` as "y", and some text. Tests may change it while it runs."""

    def __init__(self, scores):
        self.scores, self.raw, self.versions = scores, True, {}
        self.ranks = True  # It has Triton's classification extension.
        self.models = {}  # Other models' scores, by name.
        self.routed_to = lambda request: None  # The version that answers, and says so.
        self.before_reply = lambda request, context: None
        self.ensembles = {}  # The models that each calls, by name.
        self.calls = []  # Each one's payload, headers and time left. Probes are left out.

    def ModelInfer(self, payload, context):
        request = pb.ModelInferRequest.FromString(payload)
        if request.id != "guard-probe":
            self.calls.append(
                (payload, dict(context.invocation_metadata()), context.time_remaining())
            )
        self.before_reply(request, context)
        tensor, raw = request.inputs[0], request.raw_input_contents
        x = np.frombuffer(raw[0], "f4") if raw else np.float32(tensor.contents.fp32_contents)
        stated = self.routed_to(request)
        scores = self.models.get(request.model_name, self.scores)
        y = self.versions.get(stated or request.model_version, scores)(x.reshape(tensor.shape))
        for output in request.outputs:
            if self.ranks and (count := output.parameters["classification"].int64_param):
                top = [[f"{row[n]:f}:{n}:label" for n in np.argsort(-row)[:count]] for row in y]
                y = np.array(top, object)
        reply = pb.ModelInferResponse(
            model_name=request.model_name, model_version=stated, id=request.id
        )
        reply.parameters["theirs"].string_param = "kept"
        outputs = {"note": np.array([b"\xff\xfe"], object), "y": y}
        for name in [output.name for output in request.outputs] or outputs:
            array = outputs[name]
            out = reply.outputs.add(
                name=name, datatype=np_to_triton_dtype(array.dtype), shape=array.shape
            )
            if self.raw:
                content = (
                    serialize_byte_tensor(array).item()
                    if array.dtype == object
                    else array.tobytes()
                )
                reply.raw_output_contents.append(content)
            else:
                field = "bytes_contents" if name == "note" else "fp32_contents"
                getattr(out.contents, field).extend(array.ravel().tolist())
        return reply.SerializeToString() + b"\xf8\x07\x2a"  # Field 127, which nobody knows.

    def ModelStreamInfer(self, payloads, context):
        """As MLServer's, not Triton's, and with two replies to each."""
        for payload in payloads:
            yield from [self.ModelInfer(payload, context)] * 2

    def ModelMetadata(self, payload, _):
        name = pb.ModelMetadataRequest.FromString(payload).name
        return pb.ModelMetadataResponse(name=name, outputs=[{"name": "y"}]).SerializeToString()

    def ModelConfig(self, payload, context):
        name = pb.ModelConfigRequest.FromString(payload).name
        if name not in self.ensembles:
            context.abort(grpc.StatusCode.UNIMPLEMENTED, "no configuration")
        steps = [{"model_name": each} for each in self.ensembles[name]]
        config = {"name": name, "ensemble_scheduling": {"step": steps}}
        return pb.ModelConfigResponse(config=config).SerializeToString()

    def ServerReady(self, *_):
        return pb.ServerReadyResponse(ready=True).SerializeToString()

    def RepositoryModelLoad(self, *_):
        return b""

    def listening(self, port=0, credentials=None):
        unary = ("ModelInfer", "ModelMetadata", "ModelConfig", "ServerReady", "RepositoryModelLoad")
        methods = {name: grpc.unary_unary_rpc_method_handler(getattr(self, name)) for name in unary}
        methods["NewKindOfInfer"] = methods["ModelInfer"]
        methods["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(self.ModelStreamInfer)
        return listening(self, methods, port, credentials)


@contextmanager
def listening(upstream, methods, port=0, credentials=None):
    """Serve these methods of the inference service on loopback, at the `upstream`'s address."""
    handler = grpc.method_handlers_generic_handler(SERVICE, methods)
    server = grpc.server(ThreadPoolExecutor(16), [handler], options=UNLIMITED)
    address = f"127.0.0.1:{port}"
    port = (
        server.add_secure_port(address, credentials)
        if credentials
        else server.add_insecure_port(address)
    )
    upstream.address = f"127.0.0.1:{port}"
    server.start()
    try:
        yield upstream
    finally:
        server.stop(0).wait()
