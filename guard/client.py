"""A small client for `guard serve`. Any Open Inference Protocol client works as well."""

import contextlib
import uuid
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import grpc

from guard.detection.capabilities import Capabilities
from guard.detection.verdicts import EXAMPLE, UNCOVERED, Verdicts, optional_outputs
from guard.errors import GuardError, one_line
from guard.parsing import as_eps
from guard.protocol.description import read_capabilities, read_class_names, read_config
from guard.protocol.grpc_codec import decode_reply, encode_request
from guard.protocol.infer_types import (
    EPS_PARAMETER,
    EXTRA_OUTPUTS_PARAMETER,
    IMAGE_INPUT,
    InferRequest,
    Tensor,
)
from guard.protocol.messages import INFERENCE_SERVICE, Message, method_types
from guard.protocol.raw import with_lengths
from guard.rows.images import sendable_files
from guard.rows.reader import RowReader
from guard.tensors import TEXT, Array
from guard.tls import Tls


class Client:
    """A gRPC client for `guard serve`, with the same `prepare` and `predict` as `Guard`.

    `address` is HOST:PORT. `model` may be left out if the server has only one. `timeout` is in
    seconds, for each call. With `tls`, the connection uses TLS. A failed call raises `GuardError`,
    with gRPC's error as its `__cause__`.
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
        """Turn a batch in the form that calibration took into the tensor that the model takes.

        The server supplies the preprocessing, and `data` is as for `Guard.prepare`.
        """
        return self._reader.prepare(data)

    def predict(
        self,
        batch: Any,
        *,
        eps: float | str | None = None,
        outputs: Collection[str] = (),
        request_id: str | None = None,
    ) -> Verdicts:
        """Classify and flag `batch` in one request. `eps` and `outputs` are as for `Guard.predict`.

        `batch` is the tensor that the model takes, a data frame, a list of dicts or image files.
        JPEG, PNG and WebP files are sent as they are, and other images are prepared here.
        `request_id` names the request in the server's review log, and is random by default.
        """
        spec, input_map = self._reader.spec, self._reader.input_map
        parameters: dict[str, Any] = {} if eps is None else {EPS_PARAMETER: as_eps(eps)}
        named = (*optional_outputs(outputs, "outputs"), UNCOVERED)
        parameters[EXTRA_OUTPUTS_PARAMETER] = ",".join(named)
        request = InferRequest(self._name, self._inputs(batch), parameters=parameters)
        request.id = uuid.uuid4().hex if request_id is None else str(request_id)
        tensors = {}
        for tensor in decode_reply(self._call("ModelInfer", encode_request(request))).outputs:
            with contextlib.suppress(GuardError):  # An upstream's, which is not ours to refuse.
                tensors[tensor.name] = tensor.array().copy()
        if EXAMPLE in tensors:
            tensors[EXAMPLE] = input_map.from_one(spec, tensors[EXAMPLE])
        return replace(Verdicts.from_tensors(tensors), request_id=request.id)

    def close(self) -> None:
        """Close the connection. A `with` block does this at its end."""
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _inputs(self, batch: Any) -> list[Tensor]:
        reader = self._reader
        if (files := sendable_files(batch)) is not None:
            return [Tensor(IMAGE_INPUT, TEXT, (len(files),), with_lengths(files))]
        arrays = reader.input_map.inputs(reader.spec, reader.tensor(batch))
        return [Tensor.of(*each) for each in arrays.items()]

    @property
    def _class_names(self) -> tuple[str, ...] | None:
        return read_class_names(self._model_config)

    @property
    def _capabilities(self) -> Capabilities:
        return read_capabilities(self._model_config)

    @staticmethod
    def _is_refusal(error: Exception) -> bool:
        """Whether a call failed for what it sent, and not for the state of the server."""
        cause = error.__cause__
        if isinstance(cause, grpc.RpcError):
            return cause.code() == grpc.StatusCode.INVALID_ARGUMENT
        return isinstance(error, GuardError)

    @cached_property
    def _name(self) -> str:
        if self._model is not None:
            return self._model
        names: list[str] = [model.name for model in self._ask("RepositoryIndex").models]
        if len(names) != 1:
            raise GuardError(f"{self._address} serves {names}; choose one with --name (model=)")
        return names[0]

    @cached_property
    def _reader(self) -> RowReader:
        return RowReader(*read_config(self._model_config))

    @cached_property
    def _model_config(self) -> Message:
        return self._ask("ModelConfig", name=self._name).config

    def _ask(self, method: str, **fields: str) -> Message:
        request_type, reply_type = method_types(INFERENCE_SERVICE, method)
        return reply_type.FromString(self._call(method, request_type(**fields).SerializeToString()))

    def _call(self, method: str, request: bytes) -> bytes:
        call: grpc.UnaryUnaryMultiCallable[bytes, bytes] = self._channel.unary_unary(
            f"/{INFERENCE_SERVICE}/{method}"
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
