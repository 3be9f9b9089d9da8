"""From a request's tensors to the batch that the bundle's model takes."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

import numpy as np

from guard.bundle.manifest import ModelSpec
from guard.detection.coverage import Reason
from guard.errors import GuardError, ShapeError, quote
from guard.protocol.values import MAX_REQUEST_ROWS, InferRequest, Tensor
from guard.tensors import TEXT, Array, TensorSpec


class Inputs:
    def __init__(self, model: ModelSpec) -> None:
        self._parts = model.input_map.parts(model.input)
        self._is_typed = bool(model.input_map.typed)
        self._join = partial(model.input_map.join, model.input)
        self._held = model.input_map.held
        self._names = [spec.name for spec in self._parts] + [each.name for each in self._held]

    def exactly(self, tensors: Sequence[Tensor]) -> Array:
        """For the bundle's own graph, which has no answer to anything else."""
        if len(self._names) == len(tensors) == 1 and tensors[0].name == self._names[0]:
            batch = _exact(tensors[0], self._parts[0])
            return self._join([batch]) if self._is_typed else batch
        sent = [tensor.name for tensor in tensors]
        if len(self._names) == 1:
            raise GuardError(f"expected the one input {self._names[0]!r}, got {quote(sent)}")
        if unknown := sorted(set(sent).difference(self._names)):
            raise GuardError(f"expected inputs among {quote(self._names)}, got {quote(unknown)}")
        by_name = self._by_name(tensors)
        batch = self._joined([_exact(by_name[spec.name], spec) for spec in self._parts])
        if (other := self._other_held(by_name)) is not None:
            raise GuardError(f"{other}; send that, or calibrate with another --hold")
        return batch

    def loosely(self, tensors: Sequence[Tensor]) -> tuple[Array | Reason, int | None]:
        """For an upstream, which may take more. The batch or why not, and its rows if known."""
        try:
            by_name = self._by_name(tensors)
            batch = self._joined([_converted(by_name[spec.name], spec) for spec in self._parts])
            return batch if self._other_held(by_name) is None else Reason.HELD_INPUT, len(batch)
        except ShapeError:
            return Reason.SHAPE, None
        except GuardError:
            return Reason.UNREADABLE, None

    def knows(self, tensors: Sequence[Tensor]) -> bool:
        """Whether the model takes each of these."""
        return all(tensor.name in self._names for tensor in tensors)

    def _joined(self, parts: list[Array]) -> Array:
        if len(sizes := {len(part) for part in parts}) > 1:
            raise ShapeError(f"expected as many rows in each input, got {quote(sorted(sizes))}")
        return self._join(parts)

    def _by_name(self, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        sent = [tensor.name for tensor in tensors]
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


def _exact(tensor: Tensor, spec: TensorSpec) -> Array:
    if tensor.datatype != spec.datatype:
        raise GuardError(
            f"input {spec.name!r}: expected {spec.datatype}, got {quote(tensor.datatype)}"
        )
    if len(tensor.shape) == 1 and spec.row_shape == (1,):  # A column, as a data frame holds it.
        tensor = tensor._replace(shape=(*tensor.shape, 1))
    spec.check_shape(tensor.shape)
    if tensor.shape[0] > MAX_REQUEST_ROWS:
        raise GuardError(
            f"input {spec.name!r}: expected at most {MAX_REQUEST_ROWS} rows, "
            f"got {tensor.shape[0]}; split the request"
        )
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
