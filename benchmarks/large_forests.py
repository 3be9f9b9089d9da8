"""Tree ensembles of production size, trained from a seed, each with rows that it has not seen."""

from pathlib import Path
from typing import Any

import lightgbm
import numpy as np
import pandas as pd
import xgboost
from sklearn.datasets import make_classification

from guard.tensors import Array

FITTING_ROWS = 40_000
OTHER_ROWS = 4_000


def xgboost_1500(folder: Path, seed: int = 0) -> tuple[Path, pd.DataFrame]:
    """1,500 trees of depth 7, on 120 standardised features. Noisy labels keep all trees busy."""
    frame, y = _table(120, classes=2, seed=seed, noise=0.2)
    settings = {"objective": "binary:logistic", "max_depth": 7, "eta": 0.1, "seed": seed}
    settings |= {"subsample": 0.8, "colsample_bytree": 0.5}
    fitting = xgboost.DMatrix(frame[:FITTING_ROWS], y[:FITTING_ROWS])
    xgboost.train(settings, fitting, 1500).save_model(path := folder / "xgboost_1500.ubj")
    return path, frame[FITTING_ROWS:]


def lightgbm_with_categories(folder: Path, seed: int = 0) -> tuple[Path, pd.DataFrame]:
    """1,000 trees of 63 leaves, on 60 features. Ten are categories, and 20 have gaps."""
    frame, y = _table(60, classes=2, seed=seed)
    rng = np.random.default_rng(seed)
    for name, levels in zip(frame.columns[:10], range(3, 33, 3), strict=True):
        codes = rng.permutation(levels)[pd.qcut(frame[name], levels, labels=False)]
        frame[name] = pd.Categorical([f"level {code:02}" for code in codes])
    for name in frame.columns[10:30]:
        frame[name] = frame[name].mask(rng.random(len(frame)) < 0.1)
    return _lightgbm(folder / "categories.txt", frame, y, 1000, objective="binary", seed=seed)


def lightgbm_with_ten_classes(folder: Path, seed: int = 0) -> tuple[Path, pd.DataFrame]:
    """150 rounds, so 1,500 trees of 63 leaves, on 60 features."""
    frame, y = _table(60, classes=10, seed=seed)
    settings = {"objective": "multiclass", "num_class": 10, "seed": seed}
    return _lightgbm(folder / "ten_classes.txt", frame, y, 150, **settings)


def _lightgbm(
    path: Path, frame: pd.DataFrame, y: Array, rounds: int, **settings: Any
) -> tuple[Path, pd.DataFrame]:
    settings |= {"num_leaves": 63, "learning_rate": 0.05, "verbose": -1}
    fitting = lightgbm.Dataset(frame[:FITTING_ROWS], y[:FITTING_ROWS])
    lightgbm.train(settings, fitting, rounds).save_model(path)
    return path, frame[FITTING_ROWS:]


def _table(
    features: int, classes: int, seed: int, noise: float = 0.05
) -> tuple[pd.DataFrame, Array]:
    x, y = make_classification(
        FITTING_ROWS + OTHER_ROWS,
        features,
        n_informative=features // 3,
        n_redundant=features // 6,
        n_classes=classes,
        n_clusters_per_class=8 // classes + 1,
        flip_y=noise,
        random_state=seed,
    )
    x = ((x - x.mean(axis=0)) / x.std(axis=0)).astype(np.float32)
    return pd.DataFrame(x, columns=[f"feature_{n}" for n in range(features)]), y
