"""A calibrated model in this process: `Guard` for users, on the server's own `Predictor`."""

import logging
import os
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Self

import numpy as np
from prometheus_client import CollectorRegistry

from guard.backends import cuda
from guard.backends.onnx_runtime import OnnxGraph, takes_missing_values
from guard.bundle.folder import MODEL, Bundle, read_bundle, served_name
from guard.bundle.manifest import Manifest, decode
from guard.detection.capabilities import Capabilities
from guard.detection.coverage import Reason, Unanswerable
from guard.detection.detector import Detector
from guard.detection.probes import StoredProbes
from guard.detection.proofs import Proofs
from guard.detection.rules import Rules
from guard.detection.verdict_rows import concatenate
from guard.detection.verdicts import Verdicts, optional_outputs, with_uncovered
from guard.errors import GuardError, one_line, quote
from guard.monitoring import Monitor
from guard.parsing import as_eps
from guard.rows.reader import RowReader
from guard.tensors import Array, all_finite

log = logging.getLogger(__name__)

_ACTIVATION_BYTES = 32 << 20  # Held at once for the gradients. A larger batch goes in slices.


class Predictor:
    """A model and its detector, warmed up. The server and `Guard` both predict through it."""

    def __init__(self, bundle: Bundle, device: str = "cpu", threads: int | None = None) -> None:
        self.manifest: Manifest = bundle.manifest
        probes = StoredProbes(bundle)
        self._backend = OnnxGraph(
            bundle.files[MODEL],
            fixed_batch=self.manifest.model.fixed_batch,
            threads=self.manifest.threads or threads,
            device=device,
            is_half=probes.is_half,
        )
        self._takes_missing_values = takes_missing_values(bundle.files[MODEL])
        preprocessing = self.manifest.preprocessing
        self._is_text = preprocessing.is_text if preprocessing.is_text.any() else False
        table = preprocessing.table or ()
        self._unanswerable = Unanswerable(preprocessing) if table else None
        # Other models refuse only what is not finite, which is never covered.
        self._refuses_covered_rows = bool(table or self.manifest.model.input_map.typed)
        self._detector = Detector(bundle, device, threads)
        self.rules: Rules = self._detector.rules
        self._most_rows = sys.maxsize
        try:
            rows = self.manifest.model.input.coerce(probes.inputs)
            self._backend.warm_up(rows)
            self._plain = self._backend.without(self.manifest.activations)
            self.proofs = Proofs(bundle, self._plain, device)
            if device == "cuda":  # A second forward pass costs less there than two transfers.
                self._backend = self._plain
            tensors = self._backend.run(rows)
            self._detector.warm_up(rows, tensors)
            if held := sum(tensors[n][0].nbytes for n in self.manifest.activations if n in tensors):
                self._most_rows = max(
                    self.manifest.model.fixed_batch or 1, _ACTIVATION_BYTES // held
                )
            for batch in (rows, rows[:1]):
                self.predict(batch)
        except Exception as error:
            if device == "cuda":  # A missing cuDNN shows only at the first convolution.
                Predictor(bundle)  # It raises if the fault is the bundle's.
                cause = f"the model runs on the CPU and fails on the GPU ({one_line(error)[:600]})"
                raise cuda.unusable(cause) from error
            raise GuardError(
                f"the bundle fails on its own probes ({one_line(error)}); "
                "restore its manifest.json or calibrate again"
            ) from error

    def check(self, batch: Array) -> None:
        """Refuse values for which the model has no answer."""
        model = self.manifest.model
        if model.input_map.typed:
            model.input_map.check_whole(batch)
        if not (self._takes_missing_values or all_finite(batch)):
            self._check_finite(batch)
        if self._unanswerable is None:
            return
        if (unknown := self._unanswerable.cells(batch)) is not None:
            row, place = np.argwhere(unknown)[0].tolist()
            raise GuardError(
                f"the column {quote(self.manifest.preprocessing.feature_name(place))}: expected "
                f"one of the model's categories, got another in row {row}, for which it has no "
                "answer"
            )

    def _check_finite(self, batch: Array) -> None:
        preprocessing = self.manifest.preprocessing
        if not preprocessing.is_table:
            self.manifest.model.input.check_finite(batch)
            return
        for row, place in np.argwhere(~(np.isfinite(batch) | self._is_text))[:1].tolist():
            raise GuardError(
                f"the column {quote(preprocessing.feature_name(place))}: expected finite values, "
                f"got NaN or infinity in row {row}; the model takes no missing value"
            )

    def predict(self, batch: Array, is_checked: bool = True) -> Verdicts:
        """Return the verdicts at the calibrated eps, for a batch of the model's type and shape.

        `is_checked` says that the batch has passed `check`.
        """
        verdicts = self.estimate(batch, is_checked)
        if self.proofs.set_the_flag:
            return self.proofs.verified(batch, verdicts, self.rules.calibrated)
        return verdicts

    def estimate(self, batch: Array, is_checked: bool = True) -> Verdicts:
        """The verdicts of the score alone, at the calibrated eps, before any proof."""
        if len(batch) > (step := self._most_rows):
            if not is_checked:
                self.check(batch)
            return concatenate(
                [self.estimate(batch[n : n + step]) for n in range(0, len(batch), step)]
            )
        detector = self._detector
        reasons = detector.coverage.reasons(batch)
        if not is_checked and (reasons is not None or self._refuses_covered_rows):
            self.check(batch)
        return detector.detect(batch, self._backend.run(batch), reasons)

    def outputs(self, batch: Array) -> dict[str, Array]:
        """Return the model's own outputs, with no verdict."""
        tensors = self._plain.run(batch)
        return {spec.name: tensors[spec.name] for spec in self.manifest.model.outputs}

    def logits(self, batch: Array) -> Array:
        return self._plain.run(batch)[self.manifest.model.logits_tensor]


class Guard:
    """A model that flags its own brittle predictions, in your process. Get one from `Guard.load`.

    One instance may be shared between threads. It can be pickled and copied, so Spark, Ray and Dask
    can send it to their workers. The pickle holds the whole bundle, and so needs no folder, but a
    copy neither exports metrics nor captures inputs. To store a guard, keep the bundle's folder and
    not a pickle.
    """

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        manifest = predictor.manifest
        self._reader = RowReader(
            manifest.model.input, manifest.model.input_map, manifest.preprocessing
        )
        self._class_names = manifest.class_names
        self._capabilities = Capabilities.of(manifest)
        self._monitor: Monitor | None = None
        self._stale = False
        self._pickled: Callable[[], tuple[Any, ...]] | None = None  # What `_unpickled` takes.

    @classmethod
    def load(
        cls,
        bundle: str | os.PathLike[str],
        *,
        device: str = "cpu",
        threads: int | None = None,
        registry: CollectorRegistry | None = None,
        capture: str | os.PathLike[str] | None = None,
        name: str | None = None,
    ) -> Self:
        """Open the folder that calibration wrote.

        `device` is "cpu" or "cuda". `threads` limits the cores that one call of the model uses,
        which by default are all. If the model does not give the calibrated logits on this machine,
        an error is logged and every row is flagged.

        With a Prometheus `registry`, the guard exports the server's metrics there, so the same
        alerts and dashboard work. Several guards may share a registry. With several worker
        processes, load the guard in each after the fork, and scrape each, since prometheus_client's
        multiprocess mode does not see these metrics.

        With `capture`, the guard keeps a sample of its inputs in that folder for `guard audit`,
        within the server's default limits. The metrics and the capture call the model `name`, which
        by default is the name of the bundle's folder.
        """
        if threads is not None and not (isinstance(threads, int) and threads > 0):
            raise GuardError(f"threads is {quote(threads)}; give a whole number, 1 or more")
        path = Path(bundle)
        contents = read_bundle(path)
        guard = cls._opened(contents, device, threads)
        if registry is not None or capture is not None:
            baseline = contents.baseline(sidecar=False)
            folder = None if capture is None else Path(capture)
            name = name or served_name(path)
            guard._monitor = Monitor(name, contents, baseline, guard._stale, registry, folder)
        return guard

    @classmethod
    def _opened(cls, bundle: Bundle, device: str, threads: int | None) -> Self:
        guard, retained = cls(Predictor(bundle, device, threads)), bundle.retained()
        guard._pickled = lambda: (*retained(), device, threads)
        if (cause := StoredProbes(bundle).mismatch(guard._predictor.logits)) is not None:
            log.error("the calibration is stale, so every row is flagged: %s", cause)
            guard._stale = True
        return guard

    @classmethod
    def _unpickled(
        cls, manifest: bytes, files: dict[str, bytes], device: str, threads: int | None
    ) -> Self:
        """Rebuild a pickled guard. The probes run again, since another machine may differ."""
        return cls._opened(Bundle(decode(manifest), files), device, threads)

    def __reduce__(self) -> tuple[Callable[..., Self], tuple[Any, ...]]:
        if self._pickled is None:
            raise TypeError("only a Guard from Guard.load can be pickled")
        return self._unpickled, self._pickled()

    def prepare(self, data: Any) -> Array:
        """Turn a batch in the form that calibration took into the tensor that the model takes.

        The rows are scaled and normalised as in calibration. Images may be arrays, paths, files'
        bytes or Pillow images, of any sizes, and are resized and cropped as the calibration's were.
        A table may be a data frame or a list of dicts. Its columns are matched by name, those that
        the model does not take are ignored, and `None` is a missing value. Each text becomes a
        code. Put a single array in a list, to make it a batch.
        """
        return self._reader.prepare(data)

    def predict(
        self, batch: Any, *, eps: float | str | None = None, outputs: Collection[str] = ()
    ) -> Verdicts:
        """Classify and flag `batch`, which is the tensor that the model takes, as [rows, ...].

        An array is not normalised for you, so pass raw data through `prepare` first. Image files
        are prepared here, and so are data frames and lists of dicts, unless the bundle normalises
        its rows.

        With `eps`, the flag and the risk are for that eps in place of the calibrated one. It is a
        number, or a string such as "4/255". `outputs` may name `guard_confirmed`, `guard_proven`
        and `guard_example`, and for a table `guard_reasons` and `guard_explanation`. Each of those
        takes extra work.
        """
        if self._monitor is None:
            return self._predict(batch, eps, outputs)
        with self._monitor.request():
            return self._predict(batch, eps, outputs)

    def _predict(self, batch: Any, eps: float | str | None, outputs: Collection[str]) -> Verdicts:
        predictor = self._predictor
        batch = self._reader.tensor(batch)
        if asks_for_more := eps is not None or len(outputs):
            rule = predictor.rules.at(None if eps is None else as_eps(eps))
            outputs = optional_outputs(outputs, "outputs")
            predictor.proofs.check(outputs)
        verdicts = predictor.predict(batch, is_checked=False)
        if self._stale:
            verdicts = with_uncovered(verdicts, Reason.STALE_MODEL)
        if self._monitor is not None:
            self._monitor.record(batch, verdicts)
        if not asks_for_more:
            return verdicts
        is_calibrated = rule is predictor.rules.calibrated
        if not is_calibrated:
            verdicts = rule.applied_to(verdicts)
        if predictor.proofs.adds_to(outputs, is_calibrated):
            verdicts = predictor.proofs.verified(batch, verdicts, rule, outputs)
        return verdicts

    def close(self) -> None:
        """Write the capture's last rows, and take the metrics off their registry.

        A `with` block does this at its end.
        """
        if self._monitor is not None:
            self._monitor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
