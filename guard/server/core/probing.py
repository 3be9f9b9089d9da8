"""Sending probes and replays to an upstream, in whichever form it takes.

Probes are synthetic rows, which `ModelCopy` makes from the bundle. They go in batches of 64, 8 or
1, whichever the upstream takes. If it refuses the tensor of a table's model, they go by the names
of the columns, in the user's own units.

Our requests carry the id `guard-probe` or `guard-replay`, only the inputs that the bundle knows,
and no client's headers. So a model that cannot answer without further inputs fails its probes.

A reply says which version gave it, or else is from the one that its request named.
"""

import asyncio
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from guard.bundle.manifest import Manifest
from guard.errors import GuardError, UpstreamError
from guard.protocol.infer_types import Headers, InferReply, InferRequest, Tensor
from guard.rows.records import Records
from guard.server.core.upstream import Lookup, Upstream, name_scores, read_scores
from guard.tensors import Array

_PROBE_ID = "guard-probe"
_REPLAY_ID = "guard-replay"  # For a row that may be a client's, which no probe is.
CALL_SECONDS = 10
ABSENT = ("UNAVAILABLE", "NOT_FOUND")
# These say nothing of the request or of the model, only that it cannot answer now.
TRANSIENT = (*ABSENT, "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED", "CANCELLED")

_BATCH_ROWS = (64, 8, 1)  # Few servers say how many they take.
_BATCH_VALUES = 1 << 17
_CALLS_AT_ONCE = 4
_ROUND_SECONDS = 5  # After this, no more calls begin.
_TRIES_TO_MEET_A_VERSION = 64  # Where a router picks the version for each call.


class Target(NamedTuple):
    """The model and the version of the upstream that rows are sent to."""

    name: str
    route: str = ""  # The version that the requests name.
    version: str | None = None  # The one that must answer. None for whichever answers first.


class Answers(NamedTuple):
    """The scores that one version gave for some of the probes."""

    version: str
    rows: Array  # The indices of the probes that were answered.
    scores: Array  # [rows, width]


class UnscorableError(GuardError):
    """A version answered, but not with scores for each row."""

    def __init__(self, version: str, cause: str) -> None:
        super().__init__(f"its reply cannot be scored: {cause}")
        self.version = version


class _Form(NamedTuple):
    """One way to write a request: its number of rows, and its encoding."""

    rows: int
    typed: bool
    bare: bool  # A single row without its batch axis, or columns without their second.
    by_column: bool = False  # A table's records, for an upstream that makes the tensor itself.


class Prober:
    """Sends rows to an upstream's model. Its calls raise `UpstreamError` or `UnscorableError`."""

    def __init__(self, manifest: Manifest, upstream: Upstream, headers: Headers) -> None:
        self._model = model = manifest.model
        self._records = records = Records.of(model.input, model.input_map, manifest.preprocessing)
        self._upstream = upstream
        self._headers = headers
        most = max(1, _BATCH_VALUES // int(np.prod(model.input.row_shape)))
        sizes = dict.fromkeys(model.fixed_batch or min(rows, most) for rows in _BATCH_ROWS)
        self._forms = [
            _Form(rows, typed, bare)
            for rows in sizes
            for bare in (False, True)[: 1 + (rows == 1)]
            for typed in (False, True)[: 1 + (model.input.datatype != "FP16")]
        ]
        if records is not None and records.has_other_names:
            plain = [form for form in self._forms if not form.bare]
            self._forms += [
                form._replace(bare=bare, by_column=True) for form in plain for bare in (True, False)
            ]
        self._form = self._forms[0]  # The last that was answered.
        self._next_batch = 0

    @property
    def needs_typed(self) -> bool:
        """Whether the upstream read only its format's plainer form, when it last answered."""
        return self._form.typed

    async def probe(self, target: Target, rows: Array, most_calls: int | None = None) -> Answers:
        """The scores of the model's tensor `rows`, as far as time and `most_calls` allow.

        The first batch must be answered. The others take turns from one call to the next, and one
        that the upstream refuses, as it may for missing values, is left out.
        """
        if most_calls is None:  # It may take more by now.
            self._form = next(
                each for each in self._forms if each.by_column == self._form.by_column
            )
        self._form, version, scores = await self._in_any_form(target, rows, _PROBE_ID)
        form, target = self._form, target._replace(version=version)
        parts = {0: scores}
        starts = np.roll(np.arange(form.rows, len(rows), form.rows), -self._next_batch)
        waiting: Iterator[int] = iter(starts[:most_calls].tolist())
        end = time.monotonic() + _ROUND_SECONDS

        async def send() -> None:
            while time.monotonic() < end and (start := next(waiting, None)) is not None:
                self._next_batch += 1
                try:
                    _, parts[start] = await self._scores(target, rows[start:], form, _PROBE_ID)
                except UpstreamError as error:
                    if error.code in ("UNAVAILABLE", "DEADLINE_EXCEEDED"):
                        raise

        senders = (send() for _ in range(_CALLS_AT_ONCE))
        for failure in filter(None, await asyncio.gather(*senders, return_exceptions=True)):
            raise failure
        if any(part.shape[1] != scores.shape[1] for part in parts.values()):
            raise UnscorableError(version, "the number of scores changes from row to row")
        numbers = [start + np.arange(len(part)) for start, part in parts.items()]
        return Answers(version, np.concatenate(numbers), np.concatenate(list(parts.values())))

    async def replay(self, target: Target, row: Array) -> Array:
        """The scores [1, width] of one row. A failure's text is dropped: it may quote the row."""
        try:
            _, _, scores = await self._in_any_form(target, row, _REPLAY_ID)
        except UpstreamError as error:
            raise UpstreamError(error.code, "on a row that was replayed") from None
        return scores

    async def reply(self, name: str, rows: Array) -> InferReply:
        """The whole reply to the fewest of `rows` that the model takes."""
        failures = []
        for form in (form for form in self._forms if form.rows == self._forms[-1].rows):
            try:
                return await self._call(Target(name), rows, form, _PROBE_ID)
            except UpstreamError as error:
                failures.append(error)
        raise failures[0]

    async def is_loading(self, name: str) -> bool:
        """Whether the upstream says that the model is not ready. False if it will not say."""
        lookup = Lookup("ModelReady", name, "", CALL_SECONDS, self._headers)
        try:
            return not (await self._upstream.look_up(lookup)).get("ready")
        except UpstreamError:
            return False

    async def _in_any_form(
        self, target: Target, rows: Array, identity: str
    ) -> tuple[_Form, str, Array]:
        """Try each form, the last that worked first. Returns it, the version and the scores.

        Too many rows can fail in any way, so if all forms fail, the failure on the fewest is
        raised.
        """
        failures: dict[int, GuardError] = {}
        for form in dict.fromkeys([self._form, *self._forms]):
            earlier = failures.get(form.rows)
            if isinstance(earlier, UpstreamError) and earlier.code in TRANSIENT:
                continue
            try:
                return form, *await self._scores(target, rows, form, identity)
            except (UpstreamError, UnscorableError) as error:
                failures.setdefault(form.rows, error)
        raise failures[min(failures)]

    async def _scores(
        self, target: Target, rows: Array, form: _Form, identity: str
    ) -> tuple[str, Array]:
        """The version that answers, and its scores for as many of `rows` as one call takes."""
        rows = rows[: form.rows]
        for _ in range(_TRIES_TO_MEET_A_VERSION):
            reply = await self._call(target, rows, form, identity)
            version = reply.model_version or target.route
            if target.version in (None, version):
                try:
                    scores = read_scores(reply, self._model, self._model.fixed_batch or len(rows))
                except GuardError as error:
                    raise UnscorableError(version, str(error)) from error
                return version, scores[: len(rows)]
        raise UpstreamError("NOT_FOUND", "other versions answered the probes")

    async def _call(self, target: Target, rows: Array, form: _Form, identity: str) -> InferReply:
        model = self._model
        size = model.fixed_batch or min(len(rows), form.rows)
        arrays = model.input_map.inputs(model.input, np.resize(rows, (size, *rows.shape[1:])))
        if form.by_column and self._records is not None:
            columns = self._records.as_columns(arrays).items()
            arrays = {name: array[:, 0] if form.bare else array for name, array in columns}
            arrays |= {each.name: each.filled(size) for each in model.input_map.held}
        elif form.bare:
            arrays = {name: array[0] if array.ndim > 1 else array for name, array in arrays.items()}
        inputs = [Tensor.of(*each) for each in arrays.items()]
        request = InferRequest(target.name, inputs, (), target.route, identity)
        request.headers, request.deadline = self._headers, time.monotonic() + CALL_SECONDS
        reply = await self._upstream.infer(request, typed=form.typed)
        name_scores(reply, model)
        return reply
