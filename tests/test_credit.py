"""Boosters on real credit data, from their own file and a tolerances file to a served flag."""

import json

import numpy as np
import pandas as pd
import pytest

from support.native import lgb, xgb
from support.outside import shared
from support.rest import send
from support.running import serving

pytestmark = pytest.mark.slow

CUTOFF = 0.15
CREDIT = """
default = "fixed"
max_changed = 2
[columns]
Income = "5%"
Amount = { by = 100, step = 25 }
Age = { up = 2, down = 0 }
Home = { moves = [["rent", "parents"]] }
Time = { moves = [[36, 48]] }
[derived]
Ratio = "Amount / Income"
"""
LENDING = """
default = "fixed"
max_changed = 2
[columns]
annual_inc = "10%"
int_rate = 0.5
"inq_*" = 1
sub_grade = { moves = [["C1", "C2", "C3"]] }
term = "any"
"""


def credit(rows):
    return rows.assign(Ratio=rows["Amount"] / rows["Income"]), ["Time"], CREDIT


def lending(rows):
    grades = rows["sub_grade"].map(lambda n: f"{'ABCDEFG'[n // 5]}{n % 5 + 1}")
    return rows.assign(sub_grade=grades), ["term", "addr_state"], LENDING


def explained(row, explanation, prepare):
    """The row with the changes that the explanation tells."""
    changed = row.copy()
    for name, before, _, after in (change.split() for change in explanation.split("; ")):
        is_text = isinstance(row[name].iloc[0], str)
        assert row[name].iloc[0] == (before if is_text else float(before))
        changed[name] = after if is_text else float(after)
    return prepare(changed)[0] if "Ratio" in row else changed


@pytest.mark.parametrize(("make", "file"), [(xgb, "model.json"), (lgb, "model.txt")])
@pytest.mark.parametrize(("name", "prepare"), [("credit_raw", credit), ("lending", lending)])
def test_a_served_flag_and_its_reason_are_the_librarys(guard, tmp_path, make, file, name, prepare):
    rows, codes, tolerances = prepare(pd.read_csv(shared(f"tables/{name}.csv")))
    features = rows.drop(columns="bad")
    kinds = [*features.select_dtypes(exclude="number"), *codes]
    types = features.astype(dict.fromkeys(kinds, "category")).dtypes[kinds].to_dict()
    model = make(n_estimators=30).fit(features[500:].astype(types), rows["bad"][500:])
    getattr(model, "booster_", model).save_model(tmp_path / file)
    rows[:300].to_csv(tmp_path / "rows.csv", index=False)
    (tmp_path / "tolerances.toml").write_text(tolerances)

    def decide(frame):
        return model.predict_proba(frame.astype(types))[:, 1] > CUTOFF

    files = tmp_path / file, tmp_path / "rows.csv", "--tolerances", tmp_path / "tolerances.toml"
    flags = "--label-column", "bad", "--cutoff", CUTOFF, "--effort", "fast"
    code, _, err = guard("calibrate", *files, *flags, "-o", tmp_path / "loans")
    assert code == 0, err
    live = features[300:500].reset_index(drop=True)
    records = json.loads(rows[300:500].to_json(orient="records", double_precision=15))
    asked = {"guard_extra_outputs": "guard_explanation,guard_uncovered"}
    with serving(tmp_path / "loans", "--allow-examples", "--http-port", 0) as server:
        body = json.dumps({"instances": records, "parameters": asked}).encode()
        _, reply = send(server.http, "/v1/models/loans:predict", body)

    np.testing.assert_array_equal(reply["guard_prediction"], decide(live))
    told = [(n, text) for n, text in enumerate(reply["guard_explanation"]) if text]
    flagged = np.array(reply["guard_brittle"]) & ~np.array(reply["guard_uncovered"])
    assert [n for n, _ in told] == np.flatnonzero(flagged).tolist()
    assert 5 < len(told) < 100
    examples = pd.concat([explained(live[n : n + 1], text, prepare) for n, text in told])
    assert (decide(examples) != decide(live[flagged])).all()
    assert max(text.count(";") for _, text in told) <= 1
