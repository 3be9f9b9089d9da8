"""From a request's tensors to the batch that the bundle's model takes."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from guard.bundle.manifest import ModelSpec
from guard.detection.coverage import Reason
from guard.errors import GuardError, OverloadedError, ShapeError, quote
from guard.protocol.values import MAX_REQUEST_ROWS, InferRequest, Tensor, check_rows
from guard.tensors import DTYPES, TEXT, Array, TensorSpec

_BYTES_A_CONVERTED_VALUE = 8


class Inputs:
    def __init__(self, model: ModelSpec) -> None:
        self._parts = model.input_map.parts(model.input)
        self._join = partial(model.input_map.join, model.input)
        self._held = model.input_map.held
        self._names = [spec.name for spec in self._parts] + [each.name for each in self._held]
        is_plain = len(self._names) == 1 and not model.input_map.typed
        self._as_stored = (self._names[0], self._parts[0].datatype) if is_plain else None

    def exactly(self, request: InferRequest) -> Array:
        """For the bundle's own graph, which has no answer to anything else."""
        for tensor in (tensors := request.inputs):
            check_rows(tensor.name, tensor.shape)
        if self._is_as_stored(tensors):
            return _exact(tensors[0], self._parts[0])
        sent = [tensor.name for tensor in tensors]
        if len(self._names) == 1 and sent != self._names:
            raise GuardError(f"expected the one input {self._names[0]!r}, got {quote(sent)}")
        if unknown := sorted(set(sent).difference(self._names)):
            raise GuardError(f"expected inputs among {quote(self._names)}, got {quote(unknown)}")
        by_name = self._by_name(tensors)
        batch = self._joined(by_name, _exact, request)
        if (other := self._other_held(by_name)) is not None:
            raise GuardError(f"{other}; send that, or calibrate with another --hold")
        return batch

    def loosely(self, request: InferRequest) -> tuple[Array | Reason, int | None]:
        """For an upstream, which may take more. The batch or why not, and its rows if known."""
        try:
            if self._is_as_stored(tensors := request.inputs):
                batch = _converted(tensors[0], self._parts[0])
                return batch, len(batch)
            by_name = self._by_name(tensors)
            batch = self._joined(by_name, _converted, request)
            return batch if self._other_held(by_name) is None else Reason.HELD_INPUT, len(batch)
        except ShapeError:
            return Reason.SHAPE, None
        except OverloadedError:
            raise
        except GuardError:
            return Reason.UNREADABLE, None

    def knows(self, tensors: Sequence[Tensor]) -> bool:
        """Whether the model takes each of these."""
        return all(tensor.name in self._names for tensor in tensors)

    def _is_as_stored(self, tensors: Sequence[Tensor]) -> bool:
        """Whether the request is the model's own tensor, which needs no conversion."""
        return len(tensors) == 1 and tensors[0][:2] == self._as_stored

    def _joined(
        self,
        by_name: dict[str, Tensor],
        read: Callable[[Tensor, TensorSpec], Array],
        request: InferRequest,
    ) -> Array:
        tensors = [by_name[spec.name].with_raw() for spec in self._parts]
        request.reserve(sum(map(_conversion_bytes, tensors)))
        parts = [*map(read, tensors, self._parts)]
        if len(sizes := {len(part) for part in parts}) > 1:
            raise ShapeError(f"expected as many rows in each input, got {quote(sorted(sizes))}")
        return self._join(parts)

    def _by_name(self, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        sent = [tensor.name for tensor in tensors]
        if sent == self._names:
            return dict(zip(sent, tensors, strict=True))
        counts = Counter(sent)
        wrong = [spec.name for spec in self._parts if counts[spec.name] != 1]
        wrong += [each.name for each in self._held if counts[each.name] > 1]
        if wrong:
            raise GuardError(f"expected the input {wrong[0]!r} once, got {quote(sent)}")
        return {tensor.name: tensor for tensor in tensors}

    def _other_held(self, by_name: dict[str, Tensor]) -> str | None:
        for held in self._held:
            is_sent = held.value is not None and held.name in by_name
            if is_sent and (by_name[held.name].array() != held.filled(1).flat[0]).any():
                return f"input {held.name!r}: expected {held.value:g}, as in calibration"
        return None


def _conversion_bytes(tensor: Tensor) -> int:
    """The memory that it takes as an array, and again as float32 in the batch."""
    if tensor.datatype not in DTYPES:
        return tensor.array_bytes()
    return _BYTES_A_CONVERTED_VALUE * len(tensor.raw()) // DTYPES[tensor.datatype].itemsize


def _exact(tensor: Tensor, spec: TensorSpec) -> Array:
    if tensor.datatype != spec.datatype:
        raise GuardError(
            f"input {spec.name!r}: expected {spec.datatype}, got {quote(tensor.datatype)}"
        )
    if len(tensor.shape) == 1 and spec.row_shape == (1,):  # A column, as a data frame holds it.
        tensor = tensor._replace(shape=(*tensor.shape, 1))
    spec.check_shape(tensor.shape)
    return tensor.array()


def _converted(tensor: Tensor, spec: TensorSpec) -> Array:
    """From any type of number, a single row without its batch axis, or a flat column."""
    if (tensor.datatype == TEXT) != (spec.datatype == TEXT):
        raise GuardError(f"input {spec.name!r}: expected {spec.datatype}")
    array = tensor.array()
    if array.shape == spec.row_shape or (array.ndim == 1 and spec.row_shape == (1,)):
        array = array.reshape(-1, *spec.row_shape)
    spec.check_shape(array.shape)
    if array.dtype == spec.dtype:
        return array
    with np.errstate(all="ignore"):
        return array.astype(spec.dtype)


def guess_rows(request: InferRequest) -> int:
    """A shape that nothing confirms must not size our outputs without a limit."""
    shape = request.inputs[0].shape if request.inputs else ()
    return shape[0] if len(shape) > 1 and 0 < shape[0] <= MAX_REQUEST_ROWS else 1
