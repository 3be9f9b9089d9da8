"""A table as people save it gives the clean one's bundle and scores, or a stop that says why."""

import json

import numpy as np
import pytest

from support.graphs import save
from support.tables import applicants, scorecard

FRAME = applicants(120).round(3).assign(home=lambda frame: frame["home"].fillna("rent"))
FRAME.insert(0, "id", [f"a{number}" for number in range(len(FRAME))])
CLEAN = FRAME.to_csv(index=False)
GERMAN = FRAME.to_csv(index=False, sep=";", decimal=",")
SUMS = FRAME.sum(numeric_only=True).round(3).astype(str).tolist()
FLAGS = ["--eps", 0.4, "--scale", "std", "--recall", 0.5, "--scorer", "logit", "--only-eps"]
FLAGS += ["--id-column", "id", "--report-examples", 0]


@pytest.fixture
def outcome(guard, tmp_path):
    """The bundle's id and the rows' scores for a file's content, or else the two errors."""
    model = save(scorecard(), tmp_path)

    def run(content, bundle, *flags):
        (data := tmp_path / "data.csv").write_bytes(content)
        made = guard("calibrate", model, data, *FLAGS, *flags, "-o", tmp_path / bundle, "--json")
        scored = guard("score", tmp_path / "clean", data, *flags, "--json")
        if made[0] or scored[0]:
            return made[2], scored[2]
        return json.loads(made[1])["calibration_id"], json.loads(scored[1])

    return run


def test_each_form_gives_the_clean_files_result_or_names_the_cause(outcome):
    clean = outcome(CLEAN.encode(), "clean")
    assert 0 < np.sum(clean[1]["brittle"]) < len(FRAME)
    for content in (
        ("Applicants;;;;;\r\n\r\n" + GERMAN.replace("\n", "\r\n")).encode("cp1252"),
        FRAME.to_csv(index=False, sep="\t").encode("utf-16"),
        (CLEAN.replace("\na7", "\n,,,,,\na7") + f"\nTotal,{','.join(SUMS)},\n").encode(),
    ):
        assert outcome(content, "other") == clean
    on_a_mac = CLEAN.encode("mac_roman")
    assert all("--encoding" in error for error in outcome(on_a_mac, "other"))
    assert outcome(on_a_mac, "other", "--encoding", "mac_roman") == clean
