"""From a request's tensors to the batch that the bundle's model takes.

An input of shape [rows, 1] may also come with the shape [rows], as a data frame holds a column.

A table's rows may come as records: one input for each column, under its exact name and in the
user's own units, which are then normalised. Names that the model does not take are ignored, and a
missing one is an error. An input under the model's own name for it is always taken as the model
takes it.
`guard_example` comes in the form of the model's own input, even for a request that sent records.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from guard.bundle.manifest import Manifest
from guard.detection.coverage import Reason
from guard.errors import GuardError, OverloadedError, ShapeError, quote
from guard.protocol.infer_types import (
    BYTES_A_TEXT,
    MAX_REQUEST_ROWS,
    InferRequest,
    Tensor,
    check_rows,
)
from guard.rows.records import Key, Records, on_nearest
from guard.tensors import DTYPES, TEXT, Array, TensorSpec

_BYTES_A_CONVERTED_VALUE = 8


class Inputs:
    """Reads requests for one model: strictly for an embedded one, and leniently for a sidecar."""

    def __init__(self, manifest: Manifest) -> None:
        model = manifest.model
        self.records = Records.of(model.input, model.input_map, manifest.preprocessing)
        self._parts = model.input_map.parts(model.input)
        self._join = partial(model.input_map.join, model.input)
        self._held = model.input_map.held
        self._names = [spec.name for spec in self._parts] + [each.name for each in self._held]
        is_plain = len(self._names) == 1 and not model.input_map.typed
        self._as_stored = (self._names[0], self._parts[0].datatype) if is_plain else None
        self._types = [(spec.name, spec.datatype) for spec in self._parts]
        self._is_text = dict.fromkeys(self._names, False)
        self._is_text |= {name: datatype == TEXT for name, datatype in self._types}

    def from_records(self, request: InferRequest, limits_rows: bool = True) -> InferRequest:
        """The request with a table's records turned into the model's own inputs."""
        tensors, records = request.inputs, self.records
        if records is None or [tensor[:2] for tensor in tensors] == self._types:
            return request
        sent = Counter(tensor.name for tensor in tensors)
        are_columns = records.are_columns(sent)
        names = list(records.columns if are_columns else records.inputs)
        for name in (name for name in names if sent[name] != 1):
            wanted = f"the {'column' if are_columns else 'input'} {name!r} once"
            if len(names) == 1 and not are_columns and records.columns:
                wanted += f", or the columns {quote(list(records.columns))}"
            raise GuardError(
                f"expected {wanted}, got {quote([*sent.elements()])}; check its spelling"
                f"{on_nearest(name, sent, names)}, and send null or NaN for a missing value"
            )
        keys = records.columns if are_columns else records.own_keys
        by_name = {tensor.name: tensor for tensor in tensors}
        for name in names if limits_rows else ():
            check_rows(name, by_name[name].shape)
        own = [_as_its_key(by_name[name], keys.get(name), request) for name in names]
        if are_columns:
            columns = _side_by_side(own, [key.spec for key in keys.values()], _exact, request)
            try:
                own = [Tensor.of(*each) for each in records.as_inputs(columns).items()]
            except (ValueError, OverflowError) as error:
                raise GuardError(f"the records, once they are normalised: {error}") from error
        held = [each.name for each in self._held if each.name not in names]
        return replace(request, inputs=[*own, *(t for t in tensors if t.name in held)], source=None)

    def read_strictly(self, request: InferRequest) -> Array:
        """The batch for an embedded model. Any other name, type or shape raises `GuardError`."""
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

    def read_leniently(
        self, request: InferRequest
    ) -> tuple[Array | Reason, int | None, InferRequest]:
        """Read a request for an upstream, which may take more forms than the bundle's model.

        Returns the batch or the reason that there is none, the number of rows if it is known, and
        the request as `from_records` gives it.
        """
        try:
            if self._is_as_stored(tensors := request.inputs):
                batch = _converted(tensors[0], self._parts[0])
                return batch, len(batch), request
            own = self.from_records(request, limits_rows=False)
            by_name = self._by_name(own.inputs)
            batch = self._joined(by_name, _converted, request)
            is_held = self._other_held(by_name) is None
            return batch if is_held else Reason.HELD_INPUT, len(batch), own
        except ShapeError:
            return Reason.SHAPE, None, request
        except OverloadedError:
            raise
        except GuardError:
            return Reason.UNREADABLE, None, request

    def knows(self, tensors: Sequence[Tensor]) -> bool:
        """Whether the model has an input of each tensor's name and kind, text or numbers."""
        return all(self._is_text.get(each.name) == (each.datatype == TEXT) for each in tensors)

    def _is_as_stored(self, tensors: Sequence[Tensor]) -> bool:
        """Whether the request is the model's own tensor, which needs no conversion."""
        return len(tensors) == 1 and tensors[0][:2] == self._as_stored

    def _joined(
        self,
        by_name: dict[str, Tensor],
        read: Callable[[Tensor, TensorSpec], Array],
        request: InferRequest,
    ) -> Array:
        tensors = [by_name[spec.name] for spec in self._parts]
        return self._join(_side_by_side(tensors, self._parts, read, request))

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
        """A message for the first held input that was sent with another value, or None."""
        for held in self._held:
            is_sent = held.value is not None and held.name in by_name
            if is_sent and (by_name[held.name].array() != held.filled(1).flat[0]).any():
                return f"input {held.name!r}: expected {held.value:g}, as in calibration"
        return None


def _side_by_side(
    tensors: Sequence[Tensor],
    specs: Sequence[TensorSpec],
    read: Callable[[Tensor, TensorSpec], Array],
    request: InferRequest,
) -> list[Array]:
    """An array for each tensor, all with the same number of rows."""
    tensors = [tensor.with_raw() for tensor in tensors]
    request.reserve(sum(map(_conversion_bytes, tensors)))
    arrays = [*map(read, tensors, specs)]
    if len(sizes := {len(array) for array in arrays}) > 1:
        raise ShapeError(f"expected as many rows in each input, got {quote(sorted(sizes))}")
    return arrays


def _as_its_key(tensor: Tensor, key: Key | None, request: InferRequest) -> Tensor:
    """A column, converted to the type of its `key`. An input with several columns has no key."""
    if key is None or tensor.datatype == key.spec.datatype:
        return tensor
    key.spec.check_shape((*tensor.shape, 1) if len(tensor.shape) == 1 else tensor.shape)
    tensor = tensor.with_raw()
    texts = 0 if key.spelling is None else BYTES_A_TEXT * tensor.shape[0]
    request.reserve(_conversion_bytes(tensor) + texts)
    try:
        return Tensor.of(tensor.name, key.array(tensor.array()))
    except (ValueError, OverflowError) as error:
        raise GuardError(f"input {tensor.name!r}: {error}") from error


def _conversion_bytes(tensor: Tensor) -> int:
    """The memory that a tensor takes as an array, and again as float32 in the batch."""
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
    """A tensor's rows, from any type of number, a row without its batch axis, or a flat column."""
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
    """The number of rows in a request that could not be read, by its first input's shape.

    Nothing confirms that shape, so it must not size our outputs without a limit.
    """
    shape = request.inputs[0].shape if request.inputs else ()
    return shape[0] if len(shape) > 1 and 0 < shape[0] <= MAX_REQUEST_ROWS else 1
