"""A small client for `guard serve`. Any Open Inference Protocol client works as well."""

import contextlib
from functools import cached_property
from typing import Any, Self

import grpc

from guard.bundle.input_map import InputMap
from guard.bundle.preprocessing import Preprocessing
from guard.detection.verdicts import UNCOVERED, Verdicts
from guard.errors import GuardError, one_line
from guard.protocol.codec import decode_tensor, decode_texts, encode_tensor
from guard.protocol.description import read_config, read_optional_outputs
from guard.protocol.inference import EPS_PARAMETER, EXTRA_OUTPUTS_PARAMETER
from guard.protocol.messages import INFERENCE_SERVICE, Message, ModelInferRequest, method_types
from guard.tensors import DTYPES, TEXT, Array, TensorSpec
from guard.tls import Tls


class Client:
    """A served model, with the same `prepare` and `predict` as `Guard`.

    `address` is HOST:PORT. `model` may be left out where the server has only one. `timeout` is in
    seconds, for each call. A failed call raises `GuardError`, with gRPC's error as its cause.
    """

    def __init__(
        self,
        address: str,
        model: str | None = None,
        *,
        timeout: float = 60,
        tls: Tls | None = None,
    ) -> None:
        self._address = address
        self._model = model
        self._timeout = timeout
        options = [("grpc.max_receive_message_length", -1)]
        self._channel = (
            grpc.insecure_channel(address, options)
            if tls is None
            else grpc.secure_channel(address, tls.for_client(), options)
        )

    def prepare(self, data: Any) -> Array:
        """Turn rows like the calibration's data, such as uint8 images, into the model's tensor."""
        spec, _, preprocessing = self._config
        return preprocessing.prepare(data).astype(spec.dtype, copy=False)

    def predict(self, batch: Any, *, eps: float | None = None) -> Verdicts:
        """Classify and flag `batch`, the tensor that the model itself takes, in one request.

        With `eps`, the flag and the risk are for that eps in place of the calibrated one.
        """
        spec, input_map, _ = self._config
        request = ModelInferRequest(model_name=self._name)
        if self._tells_uncovered:
            request.parameters[EXTRA_OUTPUTS_PARAMETER].string_param = UNCOVERED.name
        if eps is not None:
            request.parameters[EPS_PARAMETER].double_param = float(eps)
        for name, array in input_map.inputs(spec, spec.coerce(batch)).items():
            encode_tensor(request.inputs, request.raw_input_contents, name, array)
        reply = self._call("ModelInfer", request)
        tensors = {}
        for tensor, raw in zip(reply.outputs, reply.raw_output_contents, strict=True):
            if tensor.datatype in DTYPES:
                tensors[tensor.name] = decode_tensor(tensor, raw).copy()
            elif tensor.datatype == TEXT:
                with contextlib.suppress(ValueError):  # An upstream's, which is not ours to refuse.
                    tensors[tensor.name] = decode_texts(tensor, raw)
        return Verdicts.from_tensors(tensors)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _preprocessing(self) -> Preprocessing:
        return self._config[2]

    @cached_property
    def _name(self) -> str:
        if self._model is not None:
            return self._model
        names: list[str] = [model.name for model in self._ask("RepositoryIndex").models]
        if len(names) != 1:
            raise GuardError(f"{self._address} serves {names}; choose one with --name (model=)")
        return names[0]

    @cached_property
    def _config(self) -> tuple[TensorSpec, InputMap, Preprocessing]:
        return read_config(self._model_config)

    @cached_property
    def _tells_uncovered(self) -> bool:
        return UNCOVERED.name in read_optional_outputs(self._model_config)

    @cached_property
    def _model_config(self) -> Message:
        return self._ask("ModelConfig", name=self._name).config

    def _ask(self, method: str, **fields: str) -> Message:
        request_type, _ = method_types(INFERENCE_SERVICE, method)
        return self._call(method, request_type(**fields))

    def _call(self, method: str, request: Message) -> Message:
        request_type, reply_type = method_types(INFERENCE_SERVICE, method)
        call: grpc.UnaryUnaryMultiCallable[Message, Message] = self._channel.unary_unary(
            f"/{INFERENCE_SERVICE}/{method}", request_type.SerializeToString, reply_type.FromString
        )
        try:
            return call(request, timeout=self._timeout)
        except grpc.RpcError as error:
            message = f"{self._address}: {error.code().name}: {one_line(error.details())}"
            if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.UNIMPLEMENTED):
                message += (
                    "; check that `guard serve` has its gRPC port there, and the same use of TLS"
                )
            raise GuardError(message) from error
