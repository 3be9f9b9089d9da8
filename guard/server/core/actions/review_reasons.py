"""The reasons of flagged rows, for review. They are worked out while the rows wait to be written.

A table's row has as its reasons the columns that flip it. The search takes a bounded share of one
core, and a row whose turn does not come, or whose search fails, is written without them.
"""

import logging
import math
import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from time import monotonic

import numpy as np

from guard.detection.proofs import Proofs
from guard.detection.rules import Rule
from guard.detection.verdict_rows import concatenate, take
from guard.detection.verdicts import Verdicts
from guard.server.core.batching import yield_to_requests
from guard.tensors import Array
from guard.verification.slices import advance

log = logging.getLogger(__name__)

_SHARE_OF_TIME = 0.1
_MOST_SECONDS = 1.0  # The most time that can be saved up, and spent at once.
_WAIT_SECONDS = 1.2  # Then the rows are written, even if a step of the work has not ended.
_SLICE_SECONDS = 0.004
_FIRST_ROWS, _MOST_ROWS = 16, 512  # How many rows are searched together.
_WARNING_SECONDS = 60


@dataclass(eq=False)
class Reasons:
    """The search for the reasons of one request's flagged rows.

    `batch` and `verdicts` have those rows alone.
    """

    proofs: Proofs
    rule: Rule
    batch: Array
    verdicts: Verdicts
    names: dict[int, list[str]] = field(default_factory=dict)  # By row, as far as they are known.
    has_had_its_turn: bool = False


class ReasonFinder:
    """Works out `Reasons` for all of a server's models and destinations."""

    def __init__(self) -> None:
        self._working = threading.Lock()
        self._seconds, self._counted_at = _MOST_SECONDS, monotonic()
        self._warned_at = -math.inf

    def fill_in(self, requests: Sequence[Reasons]) -> None:
        """Fill in the requests' `names`, as far as time allows. This never raises."""
        end = monotonic() + _WAIT_SECONDS
        if not requests or not self._working.acquire(timeout=_WAIT_SECONDS):
            return
        thread = threading.Thread(target=self._work, args=[requests], name="reasons", daemon=True)
        try:
            thread.start()
        except RuntimeError:
            self._working.release()
            self._warn("no thread could be started")
        else:
            thread.join(max(0, end - monotonic()))

    def _work(self, requests: Sequence[Reasons]) -> None:
        start = monotonic()
        earned = _SHARE_OF_TIME * (start - self._counted_at)
        end = start + min(_MOST_SECONDS, self._seconds + earned)
        try:
            yield_to_requests()
            by_model: defaultdict[Proofs, list[Reasons]] = defaultdict(list)
            for each in requests:
                if not each.has_had_its_turn:
                    each.has_had_its_turn = True
                    by_model[each.proofs].append(each)
            if not all(_work_out(own, end) for own in by_model.values()):
                self._warn("they would take more than their share of the time")
        except Exception as error:  # The rows are written all the same. Its text could quote them.
            self._warn(type(error).__name__)
        finally:
            self._counted_at = monotonic()
            self._seconds = end - self._counted_at
            self._working.release()

    def _warn(self, cause: str) -> None:
        if monotonic() > self._warned_at + _WARNING_SECONDS:
            self._warned_at = monotonic()
            log.warning("some flagged rows go to review without reasons", extra={"cause": cause})


def _work_out(requests: Sequence[Reasons], end: float) -> bool:
    """Find the reasons of one model's requests. Returns whether all were done by the `end`."""
    proofs, rule = requests[0].proofs, requests[0].rule
    batch = np.concatenate([each.batch for each in requests])
    # An upstream that has changed may have given some of them logits of another width.
    verdicts = concatenate([replace(each.verdicts, logits=None) for each in requests])
    owners = ((each, row) for each in requests for row in range(len(each.batch)))
    rows = slice(0, _FIRST_ROWS)
    while rows.start < len(batch):
        work, found = proofs.explaining(batch[rows], take(verdicts, rows), rule), None
        while found is None:
            if monotonic() > end:
                return False
            found = advance(work, _SLICE_SECONDS)
        for changes, (owner, row) in zip(found, owners, strict=False):
            owner.names[row] = [change.feature for change in changes]
        rows = slice(rows.stop, rows.stop + min(_MOST_ROWS, 2 * len(found)))
    return True
