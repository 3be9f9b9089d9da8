"""The search without gradients, against exact margins of tree ensembles.

Usage: python benchmarks/forests_against_exact.py [SHARED]
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from skl2onnx import to_onnx
from sklearn import datasets, ensemble

from calibration.inputs.problem import load_problem
from calibration.margins.attacks.efforts import EFFORTS
from calibration.margins.threats.norms import NORMS
from calibration.margins.threats.threat_model import ThreatModel
from calibration.running.measure import measure_by_attack
from calibration.running.work import working
from exact_forest import exact_forest_margin
from guard.tensors import Array
from rig import shared

ROWS = 12


def cases(path: Path) -> Iterator[tuple[str, Path, Array]]:
    """Each model is judged on rows that it was not fitted on, but for the one that comes fitted."""
    rng = np.random.default_rng(0)
    yield "iris", shared("models/sklearn_rf_iris.onnx"), rng.permutation(datasets.load_iris().data)

    wine, kind = datasets.load_wine(return_X_y=True)
    order = rng.permutation(len(wine))
    standard = ((wine - wine.mean(0)) / wine.std(0))[order], kind[order]
    random = datasets.make_classification(1000, 30, n_informative=12, n_classes=3, random_state=0)
    for name, model, (x, y) in [
        ("wine", ensemble.RandomForestClassifier(25, max_depth=4, random_state=0), standard),
        ("boosted", ensemble.GradientBoostingClassifier(n_estimators=20, random_state=0), random),
    ]:
        rows = x.astype(np.float32)
        path.write_bytes(to_onnx(model.fit(rows[20:], y[20:]), rows[:1]).SerializeToString())
        yield name, path, rows


def main(folder: Path) -> None:
    for name, model, x in cases(folder / "model.onnx"):
        problem = load_problem(model, x, limit=ROWS)
        rows = list(zip(problem.rows(slice(None)), problem.prediction.tolist(), strict=True))
        for norm in NORMS:
            exact = [exact_forest_margin(model, row, own, norm) for row, own in rows]
            with working(problem) as work:
                threat = ThreatModel.of(norm, work.problem.preprocessing)
                ratios = {
                    e: measure_by_attack(work, threat, e).bounds.upper / exact for e in EFFORTS
                }
            shown = (f"{e} {r.mean():.3f} (worst {r.max():.2f})" for e, r in ratios.items())
            print(name, norm, *shown, flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
