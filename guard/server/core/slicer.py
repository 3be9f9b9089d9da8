"""Each request's share of a batch's verdicts, as tensors."""

from guard.detection.verdicts import Verdicts
from guard.protocol.values import NO_PARAMETERS, Tensor
from guard.server.core.runner import as_tensors
from guard.tensors import DATATYPES


class Slicer:
    """A batch's requests come one after another, so it is turned into bytes once for them all."""

    def __init__(self) -> None:
        self._verdicts: Verdicts | None = None
        self._columns: list[tuple[str, str, tuple[int, ...], bytes, int]] = []

    def tensors(self, verdicts: Verdicts, rows: slice) -> dict[str, Tensor]:
        start, stop = rows.start, rows.stop
        if verdicts is not self._verdicts:
            if stop - start == len(verdicts.brittle):
                return as_tensors(verdicts)
            arrays = verdicts.tensors().items()
            if any(array.dtype.hasobject for _, array in arrays):
                return {name: Tensor.of(name, array[rows]) for name, array in arrays}
            self._verdicts = verdicts
            self._columns = [
                (name, DATATYPES[a.dtype], a.shape[1:], a.tobytes(), a.nbytes // len(a))
                for name, a in arrays
            ]
        count, tensors = (stop - start,), {}
        for name, kind, shape, raw, size in self._columns:
            fields = name, kind, count + shape, raw[start * size : stop * size], NO_PARAMETERS, None
            tensors[name] = tuple.__new__(Tensor, fields)  # Its constructor takes twice as long.
        return tensors
