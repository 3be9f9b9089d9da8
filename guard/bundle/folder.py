"""Reads and writes a bundle's folder.

Serving reads these files, and refuses one whose hash differs from the manifest's:

    manifest.json    The settings, the threshold and the guarantee. See manifest.py.
    model.onnx       The classifier, with its weights inlined, one input, its batch size freed
                     where the graph allows it, and its logits exposed.
    scorer.onnx      The scorer that needs no gradients. See detection/scorers.py.
    gradient.onnx, gradient_from_activations.onnx
                     The costly part of the gradient and cascade scorers. See the same module.
    rules.npz        The threshold and the risk curve at each eps. See detection/rules.py.
    logits_only.onnx, logits_only_rules.npz
                     A scorer that reads only logits and its rules, for a sidecar. They are absent
                     if scorer.onnx alone is such a scorer.
    proof.npz        The trees or the layers as arrays, if the model has proofs. See
                     verification/trees/forest.py and verification/networks/network.py.
    backward.onnx    A network's backward pass, for adversarial examples on request.
    probes.npz       Rows by which to recognise the model. See detection/probes.py.

The two gradient graphs and backward.onnx take their weights from model.onnx, as shared_weights.py
describes. No file holds a pickle. The other files have no hash, and a bundle is served without
them:

    held_out.npz     What each held-out row was given: the alerts' baseline. See held_out.py.
    margins.npz      A margin file for all calibration rows, without their ids.
    clever.npz       A margin file for CLEVER's rows, if the model has true gradients.
    digests.npz      Only where rows could be guessed from their digests, which the margin files
                     then lack: the first `bits` of each digest as sorted `keys`, and the number of
                     `distinct_rows`.
    report.json, report.html
                     The report, without examples.

A bundle holds no row and no id from the data. Whatever shows those is written `beside` it.

A bundle is replaced in one step (guard/atomic.py), and a reader never gets parts of two.
"""

import hashlib
import io
import logging
import os
import shutil
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from guard.atomic import check_writable, replacing_folder
from guard.bundle.gates import Gate, gate_flag, reported_gates
from guard.bundle.held_out import Baseline, parse_baseline, read_held_out
from guard.bundle.manifest import FORMAT, VERIFIED, Manifest, decode
from guard.bundle.shared_weights import (
    LOCATION,
    has_external_data,
    references,
    with_weights,
    without_weights,
)
from guard.errors import GuardError, printable
from guard.tensors import Array

log = logging.getLogger(__name__)

MANIFEST = "manifest.json"
MODEL = LOCATION
SCORER = "scorer.onnx"
GRADIENT = "gradient.onnx"
GRADIENT_FROM_ACTIVATIONS = "gradient_from_activations.onnx"
BACKWARD = "backward.onnx"
PROOF = "proof.npz"
RULES = "rules.npz"
PROBES = "probes.npz"
MARGINS = "margins.npz"
CLEVER = "clever.npz"
DIGESTS = "digests.npz"
PAGE = "report.html"
# The graphs that take their weights from the model.
_SHARING = (GRADIENT, GRADIENT_FROM_ACTIVATIONS, BACKWARD)
_OPTIONAL = (MARGINS, CLEVER, DIGESTS)  # Never carried over from a bundle that is replaced.
LOGITS_ONLY = {SCORER: "logits_only.onnx", RULES: "logits_only_rules.npz"}  # Their substitutes.
_MAX_BYTES_KEPT = 16 << 20
_MAX_READS = 20  # How often a folder is read again if it is replaced each time.

_T = TypeVar("_T")


@dataclass(frozen=True)
class Bundle:
    """A manifest, and the contents of the other files by name."""

    manifest: Manifest
    files: Mapping[str, bytes] = field(repr=False)
    failed_gates: tuple[str, ...] = ()  # The flags of the gates that calibration failed.
    folder: Path | None = None  # Where it was read from, with links resolved.
    held_out: bytes = field(default=b"", repr=False)  # That folder's held_out.npz, if any.

    def arrays(self, name: str) -> dict[str, Array]:
        with np.load(io.BytesIO(self.files[name]), allow_pickle=False) as file:
            return dict(file)

    def graph(self, name: str) -> bytes | None:
        """One of the ONNX graphs with all its weights, to run. None if the bundle lacks it."""
        content = self.files.get(name)
        return with_weights(content, self.files[MODEL]) if content and name in _SHARING else content

    def baseline(self, sidecar: bool) -> Baseline:
        """The held-out rows' scores and predictions, for the scorer that a server would use."""
        return parse_baseline(self.held_out, self.manifest, sidecar)

    def as_stored(self) -> "Bundle":
        """The manifest and the files that `read_bundle` would give once this one is written."""
        manifest = decode(self.manifest.text)
        return Bundle(manifest, {name: self.files[name] for name in _served_files(manifest)})

    def deferred(self, name: str) -> Callable[[], bytes]:
        """A function that returns the file `name` later. A graph comes with all its weights.

        A file over `_MAX_BYTES_KEPT` is held open instead of in memory, so that it outlasts its
        folder. If someone writes into that file in place, as `cp` does, the function raises
        `GuardError`.
        """
        read = self._reader(name)
        if name not in _SHARING or not has_external_data(self.files[name]):
            return read
        read_model = self._reader(MODEL)
        return lambda: with_weights(read(), read_model())

    def retained(self) -> Callable[[], tuple[bytes, dict[str, bytes]]]:
        """A function that returns the manifest's text and all files later, as `deferred` does."""
        text, readers = self.manifest.text, {name: self._reader(name) for name in self.files}
        return lambda: (text, {name: read() for name, read in readers.items()})

    def _reader(self, name: str) -> Callable[[], bytes]:
        content = self.files[name]
        # On Windows, an open file would keep its folder from being replaced.
        if self.folder is not None and len(content) > _MAX_BYTES_KEPT and sys.platform != "win32":
            with suppress(OSError, GuardError):  # The folder has been replaced already.
                return _OpenFile(self.folder / name, hashlib.sha256(content).digest()).read
        return lambda: content

    def logits_only(self) -> "Bundle":
        """This bundle with the scorer that reads only logits in place of its own."""
        variant = self.manifest.logits_only
        if variant is None:
            return self
        manifest = replace(
            self.manifest,
            **vars(variant),
            guarantee=replace(self.manifest.guarantee, proven=False),
            features_tensor=None,
            band=None,
            rival_ratio=None,
            logits_only=None,
        )
        files = {name: self.files[LOGITS_ONLY.get(name, name)] for name in _served_files(manifest)}
        return Bundle(manifest, files, folder=self.folder)

    def for_sidecar(self) -> "Bundle":
        """The bundle that a sidecar serves, which sees only the model's logits.

        The verified scorer stays, since it proves rows on the bundle's own copy of the model.
        """
        return self if self.manifest.scorer == VERIFIED else self.logits_only()


class _OpenFile:
    """A file that is held open, so that it outlasts a move or the removal of its folder."""

    def __init__(self, path: Path, sha256: bytes) -> None:
        self._name, self._sha256 = path.name, sha256
        self._file = path.open("rb", buffering=0)
        weakref.finalize(self, self._file.close)
        self._reading = threading.Lock()
        self._check(hashlib.file_digest(self._file, "sha256").digest())

    def read(self) -> bytes:
        content = b""
        with self._reading, suppress(OSError):  # A network's file system forgets removed files.
            self._file.seek(0)
            content = self._file.readall()
        self._check(hashlib.sha256(content).digest())
        return content

    def _check(self, sha256: bytes) -> None:
        if sha256 != self._sha256:
            raise GuardError(
                f"the bundle's {self._name} has changed since it was loaded; load the bundle again"
            )


def sharing_weights(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """A bundle's files, in which the graphs of gradients refer to the model for its weights."""
    return {
        name: without_weights(content, files[MODEL]) if name in _SHARING else content
        for name, content in files.items()
    }


def served_name(path: Path) -> str:
    """The name under which the bundle at `path` is served: its folder's.

    Links are not resolved, so that `resnet -> resnet-v7` keeps its name as its target changes.
    """
    return Path(os.path.abspath(path)).name  # noqa: PTH100


def beside(path: Path, name: str) -> Path:
    """The path `BUNDLE.name`, for a file that shows the data and must not travel with a bundle."""
    folder = path.resolve()
    return folder.with_name(f"{folder.name}.{name}")


def margin_files(path: Path) -> list[Path]:
    """The places where a bundle's measured margins may be."""
    return [place for name in (MARGINS, CLEVER) for place in (path / name, beside(path, name))]


def destination_on_failure(path: Path) -> Path:
    """Where a calibration that failed a gate goes: never over the bundle at `path`."""
    if not (path / MANIFEST).exists():
        return path
    named = path if path.name == served_name(path) else path.resolve()
    return named.with_name(f"{named.name}.failed")


def read_manifest(path: Path) -> Manifest:
    return read_folder(path, lambda _, manifest: manifest)


def read_folder(path: Path, read: Callable[[Path, Manifest], _T]) -> _T:
    """Return `read(folder, manifest)` for one whole bundle, and never for parts of two.

    A link is resolved once. If the folder itself is replaced meanwhile, it is read again.
    """
    with _loading(path):
        for _ in range(_MAX_READS - 1):
            folder = Path(os.path.realpath(path))
            before = _identity(folder)
            try:
                result = read(folder, _manifest_in(folder))
            except GuardError:
                if _identity(folder) == before == _identity(path):
                    raise
            else:
                if _identity(folder) == before:
                    return result
        # Something else may keep changing the folder. The hashes still refuse a mixture.
        return read(folder, _manifest_in(folder))


def read_gates(path: Path, manifest: Manifest) -> tuple[Gate, ...]:
    if manifest.needs_report:
        return reported_gates(path, manifest.calibration_id)
    return manifest.gates


def read_bundle(path: Path) -> Bundle:
    """The manifest and the files that serving needs, each checked against its hash."""
    bundle = read_folder(path, _bundle_in)
    if bundle.failed_gates:
        message = (
            "the bundle %s failed the gate %s in calibration; its report.html says by how much"
        )
        log.warning(message, printable(path), " and ".join(bundle.failed_gates))
    return bundle


def check_destination(path: Path) -> None:
    """Refuse a `path` that holds anything but a bundle, or cannot be replaced in one step."""
    target = path.resolve()
    if os.path.ismount(target) or Path.cwd().is_relative_to(target):
        raise GuardError(
            f"cannot replace {path}: it is a mount point or holds the working folder; "
            "name a folder inside it"
        )
    check_writable(path)
    if target.exists() and not (target.is_dir() and _is_replaceable(target)):
        raise GuardError(f"{path} exists and is not a bundle; remove it or choose another path")


def write_bundle(bundle: Bundle, path: Path) -> None:
    """Write or replace a bundle in one step. Other files in the old folder are carried over."""
    check_destination(path)
    files = {**bundle.files, MANIFEST: bundle.manifest.text}
    with replacing_folder(path) as staged:
        if path.exists():
            replaced = {*files, *_old_files(path), *_OPTIONAL}
            shutil.copytree(
                path,
                staged,
                symlinks=True,
                dirs_exist_ok=True,
                ignore=lambda folder, _: replaced if Path(folder) == path else (),
            )
        for name, content in files.items():
            (staged / name).write_bytes(content)


@contextmanager
def _loading(path: Path) -> Iterator[None]:
    try:
        yield
    except GuardError as error:
        raise GuardError(f"cannot load the bundle {path}: {error}") from error


def _identity(folder: Path) -> tuple[int, int, int] | None:
    """A key that changes once another folder is in this one's place, even with the same inode."""
    try:
        stat = folder.stat()
    except OSError:
        return None
    return stat.st_dev, stat.st_ino, stat.st_ctime_ns


def _manifest_in(folder: Path) -> Manifest:
    if not folder.is_dir():
        cause = "it is a file" if folder.exists() else "no such folder"
        raise GuardError(f"{cause}; give the folder that `guard calibrate -o` wrote")
    return decode(_read(folder, MANIFEST))


def _bundle_in(folder: Path, manifest: Manifest) -> Bundle:
    files = {name: _read_checked(folder, name, manifest) for name in _served_files(manifest)}
    for name in files.keys() & _SHARING:
        try:
            references(files[name], len(files[MODEL]))
        except GuardError as error:
            raise GuardError(f"{name} is damaged ({error}); calibrate again") from error
    gates = read_gates(folder, manifest)
    failed = tuple(printable(gate_flag(gate.name)) for gate in gates if not gate.passed)
    return Bundle(manifest, files, failed, folder, read_held_out(folder))


def _served_files(manifest: Manifest) -> list[str]:
    verification = manifest.verification
    return [
        *(MODEL, PROBES),
        *([SCORER] if manifest.scorer != "gradient" or manifest.rival_ratio else []),
        *([RULES] if manifest.format_version > 1 and manifest.scorer != VERIFIED else []),
        *([GRADIENT] if manifest.scorer in ("gradient", "cascade") else []),
        *([GRADIENT_FROM_ACTIVATIONS] if manifest.activations and manifest.rival_ratio else []),
        *(LOGITS_ONLY.values() if manifest.logits_only else []),
        *([PROOF] if verification and verification.proofs else []),
        *([BACKWARD] if verification and verification.has_backward_graph else []),
    ]


def _old_files(folder: Path) -> list[str]:
    """The files of the bundle that is being replaced, which the new one may not have."""
    try:
        return _served_files(decode(_read(folder, MANIFEST)))
    except GuardError:
        return []


def _is_replaceable(folder: Path) -> bool:
    # A damaged or newer bundle may be replaced too, so this looks for the mark and does not parse.
    manifest = folder / MANIFEST
    if manifest.is_file():
        return FORMAT.encode() in manifest.read_bytes()
    return not any(folder.iterdir())


def _read_checked(folder: Path, name: str, manifest: Manifest) -> bytes:
    content = _read(folder, name)
    if hashlib.sha256(content).hexdigest() != manifest.sha256.get(name):
        raise GuardError(
            f"{name} is not the file that was calibrated (its hash differs); "
            "restore it or calibrate again"
        )
    return content


def _read(folder: Path, name: str) -> bytes:
    try:
        return (folder / name).read_bytes()
    except OSError as error:
        raise GuardError(
            f"{name}: {error.strerror}; give the whole folder that `guard calibrate -o` wrote"
        ) from error
