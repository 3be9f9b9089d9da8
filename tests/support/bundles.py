import hashlib
from dataclasses import replace

from calibration.data.result_files import to_npz
from guard.bundle.folder import Bundle, read_bundle, write_bundle

# Keywords of `calibrate`. These two checks only add to the report, and set no threshold.
NO_CHECKS = {"adaptive_attack": False, "clever": False}
# For a test that needs some bundle, whatever its scorer. Training one takes most of a small run.
PLAIN = {"scorer": "logit", **NO_CHECKS}


def save_bundle(bundle, path, probes=None, **changes):
    """With other probes, or other fields in its manifest. Returns its calibration id."""
    files = {**bundle.files, **({"probes.npz": to_npz(probes)} if probes else {})}
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    write_bundle(Bundle(replace(bundle.manifest, sha256=hashes, **changes), files), path)
    return read_bundle(path).manifest.calibration_id
