"""Tables with every kind of column, and the libraries' own answers on rows and examples."""

import lightgbm
import numpy as np
import pandas as pd
import xgboost

import calibration
from calibration.inputs.problem import load_problem

JOBS, TERMS = ["clerk", "farmer", "nurse", "self employed", "smith"], [12, 24, 36, 48]


def applicants(rows=600, seed=0):
    """A frame with gaps, zeros, and categories of texts and of numbers, and its labels."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "net income": rng.normal(50, 15, rows).round(1),
            "job": pd.Categorical(rng.choice([*JOBS, None], rows), categories=JOBS),
            "balance": rng.normal(0, 2, rows).round(2) * (rng.random(rows) < 0.7),
            "term": pd.Categorical(rng.choice(TERMS, rows)),
        }
    )
    risk = (50 - frame["net income"]) / 12 + frame["balance"] / 2 + 2 * (frame["balance"] == 0)
    risk += 1.5 * frame["job"].isin(JOBS[::3]) + 1.5 * (frame["term"] == 24) - 1.3
    frame.loc[rng.random(rows) < 0.1, "net income"] = np.nan
    return frame, (risk + rng.normal(size=rows) / 2).to_numpy()


def xgb(**options):
    usual = {"n_estimators": 12, "max_depth": 4, "enable_categorical": True, "n_jobs": 1}
    return xgboost.XGBClassifier(**usual | options)


def lgb(**options):
    usual = {"n_estimators": 12, "num_leaves": 12, "min_data_per_group": 10, "learning_rate": 0.3}
    return lightgbm.LGBMClassifier(**usual | {"n_jobs": 1, "verbose": -1} | options)


def as_frame(rows, problem, like):
    """Rows of numbers, such as examples, as the frame that the library takes."""
    frame = like.iloc[np.zeros(len(rows), int)].reset_index(drop=True)
    table, names = problem.preprocessing.table, problem.preprocessing.columns
    for place, name in enumerate(names):
        values = rows[:, place].astype(float)
        if table and table[place].vocabulary is not None:
            values = [table[place].text(value) or np.nan for value in values]
        is_category = isinstance(like[name].dtype, pd.CategoricalDtype)
        frame[name] = pd.Series(values).astype(like[name].dtype) if is_category else values
    return frame


def verified(model, frame, decide, data=None, proves=True, **keywords):
    """Verify, and hold each decision and each example to `decide`, which is the library's."""
    data = frame if data is None else data
    eps = keywords.pop("eps", 0.3)
    found = calibration.verify(model, data, eps=eps, scale="std", **keywords)
    np.testing.assert_array_equal(found.prediction, decide(frame))
    assert 0 < found.confirmed.sum() < len(frame)
    assert not proves or (found.confirmed | found.proven).all()
    examples = as_frame(
        found.example[found.confirmed], load_problem(model, data, **keywords), frame
    )
    differs = decide(examples) != found.prediction[found.confirmed]
    assert differs.reshape(len(examples), -1).any(axis=1).all()
    return found
