import hashlib
from dataclasses import replace

from calibration.data.tables import to_npz
from guard.bundle.folder import Bundle, read_bundle, write_bundle


def save_bundle(bundle, path, probes=None, **changes):
    """With other probes, or other fields in its manifest. Returns its calibration id."""
    files = {**bundle.files, **({"probes.npz": to_npz(probes)} if probes else {})}
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    write_bundle(Bundle(replace(bundle.manifest, sha256=hashes, **changes), files), path)
    return read_bundle(path).manifest.calibration_id
