"""The parity check, which compares what is attacked, proven and served with the user's own model.

It comes before any guarantee or proof, and no flag overrides it.

- The decision is compared with each label output and the scores, on real rows and on points that
  close in on the boundary from both sides. A mismatch stops the run.
- The layers or trees that proofs read are compared with the model's logits and decision, on corners
  and inner points of boxes around the rows, and on both sides of the trees' thresholds. A mismatch
  withdraws the proofs.
- A native model's library is asked at the same kinds of point. A mismatch stops the run.

Points within rounding of the boundary do not count. The check takes a sample, so it cannot show
that the two agree everywhere.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from calibration.graph.batching import BatchedModel
from calibration.graph.encoder.columns import columns_of
from calibration.graph.head.explaining import Evidence
from calibration.graph.head.probing import Probes, tolerance_of
from calibration.graph.model import ImportedModel
from calibration.graph.original import Original
from calibration.graph.precision import agree, precision_of
from calibration.memory import stop_if_out_of_memory
from guard.backends.onnx_runtime import runtime_errors
from guard.detection.activations import recover_logits
from guard.detection.verdicts import as_logits, logit_margin
from guard.errors import GuardError, one_line, quote
from guard.tensors import Array
from guard.verification.networks.network import Network
from guard.verification.outcome import UnsupportedError
from guard.verification.trees.cells import Cells
from guard.verification.trees.forest import Forest, Layout
from guard.verification.trees.walk import SplitTable, Walker

_BISECTIONS = 12
_ROUNDING = 10  # Times the head's tolerance: two graphs may sum in different orders.
_RETRIED_SHARE = 0.02
_RADII = (0.003, 0.03, 0.3, 1)  # Of a feature's spread.
_BOX_POINTS = 64
_THRESHOLD_POINTS = 256
_LIBRARY_THRESHOLD_POINTS = 4096  # A library takes them all in one call.
_LOST_DIGITS = 1e-6  # In the log of a probability that was rounded near 1, over that of 1 - p.
_UNDERFLOW = -60
_MAX_LOGIT = 12  # Past this logit, a probability has too few digits left to give it back.


@dataclass(frozen=True)
class Parity:
    """Compares the served graph with the user's own model. `rows` are real, in data units."""

    model: BatchedModel
    imported: ImportedModel
    original: Original
    labels: Sequence[str]  # The outputs that follow from the decision.
    rows: Array

    def check_decisions(self, batch: Array, logits: Array, pairs: int) -> None:
        """Stop unless both models decide alike on `batch`, and near the decision boundary.

        `logits` are the served graph's on `batch`. The boundary is sought between up to `pairs`
        pairs of rows.
        """
        near = self.imported.tensor(self._across_the_boundary(pairs))
        self.check_library(np.concatenate([near, self.imported.tensor(self._in_boxes())]))
        answers = self._run_original(np.concatenate([batch, near]), len(batch))
        for name, count in self._differing(*answers, np.concatenate([logits, self._logits(near)])):
            raise GuardError(
                f"the model's own output {quote(name)} differs from the decision that would be "
                f"guarded, on {count:,} of the rows and points that were tried; state its rule "
                "with --cutoff, or export the model in a plainer form"
            )

    def check_library(self, batch: Array, what: str = "points that were tried") -> None:
        """Stop unless the library of a native model predicts what we serve."""
        if (library := self.original.library) is not None and len(batch):
            library.check(self.imported.spec, batch, self.model.outputs, what)

    def check_network(self, network: Network) -> None:
        """Raise `UnsupportedError` unless `network` gives the model's logits around the rows."""
        batch = self.imported.tensor(self._in_boxes())
        for row, logits in zip(batch, self._checked_logits(batch), strict=True):
            encoded = network.encoding.encode(row.ravel())
            if encoded is None or not np.isfinite(logits).all():
                continue
            ours, theirs = self._comparable(network.evaluate(encoded[:, None]).T, logits[None])
            if not agree(ours, theirs, "FP32"):
                raise UnsupportedError("our reading of the network disagrees with the model")

    def check_forest(self, forest: Forest) -> None:
        """Raise `UnsupportedError` unless `forest` gives the model's logits.

        They are compared around the rows, and on both sides of the trees' thresholds.
        """
        spec = self.imported.spec
        cells = Cells(forest, self.imported.preprocessing, spec.input.dtype)
        if self.original.library is not None:
            batch = self._at_thresholds(forest, cells, _LIBRARY_THRESHOLD_POINTS)
            self.check_library(batch, "points on both sides of its thresholds")
        batch = self._at_thresholds(forest, cells, _THRESHOLD_POINTS)
        layout, points = Layout(forest), cells.bounding_boxes(cells.of(batch), np.zeros(len(batch)))
        leaves, theirs = (
            Walker(layout, SplitTable(layout)).leaves(points),
            self._checked_logits(batch),
        )
        if forest.tail is None:
            ours, theirs = self._comparable(forest.logits[leaves].sum(axis=1), theirs)
            lost = _LOST_DIGITS * np.exp(np.abs(ours)) if spec.activation != "none" else 0
            is_same = np.abs(ours - theirs) <= 2 * forest.rounding.max() + lost
        else:  # Its outputs need only rank as the logits do.
            sums = forest.tail.sums[leaves].sum(axis=1)
            least, most = forest.tail.bounds(sums, sums)
            is_same = (least <= theirs + 1e-5) & (theirs - 1e-5 <= most)
            if spec.decision.kind.scores_are_logits and not spec.decision.kind.is_curved:
                top = np.take_along_axis(most, theirs.argmax(axis=1)[:, None], axis=1)
                is_same = top + 1e-5 >= least
        if not is_same.all():
            raise UnsupportedError("our reading of the trees disagrees with the model")

    def _at_thresholds(self, forest: Forest, cells: Cells, count: int) -> Array:
        """A batch of points around the rows, and `count` more with half their values at a split."""
        rng, inside = np.random.default_rng(0), self.imported.tensor(self._in_boxes())
        batch = np.resize(inside, (count, *inside.shape[1:]))
        first, past = forest.first_cell[:-1, None], forest.first_cell[1:, None]
        cell = rng.integers(first, past, (len(first), len(batch)))
        # The outermost edges are the largest numbers, and the rows bring their missing values.
        x = np.where(rng.random(cell.shape) < 0.5, forest.start[cell], forest.end[cell])
        is_inner = (x != forest.start[first]) & (x != forest.end[past - 1])
        is_edge = is_inner | ~forest.ordered[:, None]
        moved = (rng.random(cell.shape) < 0.5) & is_edge & (np.abs(x) < 2.0**31 - 128)
        batch = np.concatenate([inside, cells.into(batch, np.where(moved, x, cells.of(batch)))])
        return np.asarray(batch[cells.known(cells.of(batch))])

    def _checked_logits(self, batch: Array) -> Array:
        """The served logits. Raises `UnsupportedError` if the user's model decides otherwise."""
        logits, top_k = self._logits(batch), self.imported.spec.decision.top_k
        if (
            top_k > 1
            and self.imported.logits_from_probabilities
            and np.sort(logits)[:, -top_k].min() < _UNDERFLOW
        ):
            raise UnsupportedError("the probabilities of some of the highest classes round to 0")
        for name, _ in self._differing(*self._run_original(batch, 0), logits):
            raise UnsupportedError(f"the output {quote(name)} differs from the guarded decision")
        return logits

    def _comparable(self, *logits: Array) -> list[Array]:
        """Logits without the shift that all classes share, and clipped where they lost digits."""
        spec = self.imported.spec
        if spec.decision.link == "softmax":
            logits = tuple(each - each.max(axis=1, keepdims=True) for each in logits)
        are_lossy = spec.activation != "none" and self.imported.logits_from_probabilities
        return [each.clip(-_MAX_LOGIT, _MAX_LOGIT) if are_lossy else each for each in logits]

    def _logits(self, batch: Array) -> Array:
        if not len(batch):
            return np.empty((0, self.model.spec.classes), np.float32)
        return self.model.logits(batch)

    def _run_original(
        self, batch: Array, real_rows: int
    ) -> tuple[Array, Array, dict[str, list[Array]]]:
        """Run the user's model on each row. It may fail only past the first `real_rows`.

        Returns the batch, the indices of the rows that were answered, and the outputs for those.
        """
        spec, run = self.imported.spec, self.original.open()
        shown = [spec.scores_output] * any(o.name == spec.scores_output for o in spec.outputs)
        values: dict[str, list[Array]] = {name: [] for name in (*self.labels, *shown)}
        answered = []
        for number, feed in enumerate(self.original.feeds(spec, batch)):
            try:
                outputs = run(feed)
            except runtime_errors() as error:
                stop_if_out_of_memory(error)
                if number >= real_rows:
                    continue
                raise GuardError(
                    f"the model fails on a row of the data ({one_line(error)}); remove such rows"
                ) from error
            answered.append(number)
            for name, found in values.items():
                found.append(outputs[name].ravel())
        return batch, np.array(answered, int), values

    def _differing(
        self, batch: Array, answered: Array, values: dict[str, list[Array]], logits: Array
    ) -> list[tuple[str, int]]:
        """The outputs that show another decision than ours, and at how many points."""
        batch, logits = batch[answered], logits[answered]
        wrong = {name: self._is_wrong(name, values, logits) for name in values}
        again = np.flatnonzero(sum(wrong.values(), np.zeros(len(batch))))
        if 0 < len(again) <= max(2, _RETRIED_SHARE * len(batch)):
            # A model that rounds inside may decide otherwise in a batch of another size.
            logits[again] = [self._logits(batch[None, number])[0] for number in again]
            wrong = {name: self._is_wrong(name, values, logits) for name in values}
        return [(name, int(each.sum())) for name, each in wrong.items() if each.any()]

    def _is_wrong(self, name: str, values: dict[str, list[Array]], logits: Array) -> Array:
        """A mask of the points at which one output shows another decision than `logits` do."""
        spec, rule = self.imported.spec, self.imported.spec.decision
        logits = np.where(np.isfinite(logits).all(axis=1, keepdims=True), logits, 0)
        tolerance = _ROUNDING * tolerance_of(logits, precision_of(self.imported.graph))
        evidence = Evidence(Probes(logits, values), tolerance)
        if name in self.labels:
            return evidence.outliers(name, rule)
        scores = np.array(values[name])
        if spec.activation == "other" and (rule.cutoffs or scores.shape != logits.shape):
            return np.zeros(len(logits), bool)  # Such scores say no more than their order.
        theirs = as_logits(recover_logits(scores, spec.activation))
        if spec.activation == "other":
            rule = replace(rule, min_confidence=None)
        differs = (rule.decide(theirs) != rule.decide(logits)).reshape(len(logits), -1).any(axis=1)
        is_told = logit_margin(replace(rule, flips=()).decision_scores(theirs)) > 0
        return np.asarray(differs & is_told & evidence.clear(rule))

    def _across_the_boundary(self, pairs: int) -> Array:
        """The points of bisections between pairs of rows that have different decisions."""
        rule, rng = self.imported.spec.decision, np.random.default_rng(0)

        def decide(rows: Array) -> Array:
            return rule.decide(self._logits(self.imported.tensor(rows))).reshape(len(rows), -1)

        rows, decisions = self.rows, decide(self.rows)
        if (decisions == decisions[0]).all():
            rows = np.concatenate([rows, self._in_boxes((1, 3, 10), 4 * pairs)])
            decisions = decide(rows)
        first, second = np.nonzero((decisions[:, None] != decisions).any(axis=2))
        some = rng.permutation(len(first))[:pairs]
        start, end, own = rows[first[some]], rows[second[some]], decisions[first[some]]
        near, far = np.zeros((len(some), 1)), np.ones((len(some), 1))
        points = [rows[:0]]
        for _ in range(_BISECTIONS if len(some) else 0):
            middle = (near + far) / 2
            points.append(
                self._valid(start + middle * (end - start), np.where(middle < 0.5, start, end))
            )
            stays = (decide(points[-1]) == own).all(axis=1, keepdims=True)
            near, far = np.where(stays, middle, near), np.where(stays, far, middle)
        return np.concatenate(points)

    def _in_boxes(self, radii: Sequence[float] = _RADII, count: int = _BOX_POINTS) -> Array:
        """Corners and inner points of boxes of several sizes, with categories from other rows."""
        rng = np.random.default_rng(0)
        rows, others = self.rows[rng.integers(len(self.rows), size=(2, count))]
        spread = np.nan_to_num(np.fmax.reduce(self.rows) - np.fmin.reduce(self.rows))
        spread = np.where(spread > 0, spread, spread.max() or 1)
        way = rng.uniform(-1, 1, rows.shape)
        way[::2] = np.sign(way[::2])
        radius = np.resize(np.repeat(radii, 2), count)[:, None]
        mixed = np.where(rng.random(rows.shape) < radius / 2, others, rows)
        return self._valid(np.where(np.isnan(mixed), mixed, rows) + radius * spread * way, mixed)

    def _valid(self, points: Array, real: Array) -> Array:
        """The nearest rows that the model can take. Categories and missing values are `real`'s."""
        preprocessing = self.imported.preprocessing
        points = points.clip(*preprocessing.limits())
        if preprocessing.table is not None:
            columns = columns_of(self.imported)
            points = np.where([each.integer for each in columns], np.rint(points), points)
            is_listed = [each.categories is not None for each in columns]
            points = np.where(is_listed | np.isnan(points), real, points)
        return points.astype(np.float32)
