"""The log keeps only listed fields, so that it holds no input. None of ours may be lost by that."""

import ast
import json
import logging

from guard.server.logs import JsonFormatter
from support.outside import ROOT


def test_every_field_that_the_server_logs_reaches_the_line_and_no_other():
    trees = (ast.parse(path.read_text()) for path in (ROOT / "guard").rglob("*.py"))
    extras = [
        n.value
        for t in trees
        for n in ast.walk(t)
        if getattr(n, "arg", None) == "extra"
        if isinstance(n, ast.keyword)
    ]
    ours = {key.value: "given" for extra in extras for key in extra.keys if key is not None}
    record = logging.makeLogRecord({"name": "guard.test", "levelname": "INFO", "row": [1]} | ours)
    line = json.loads(JsonFormatter().format(record))
    assert {"model", "cause", "flag"} <= ours.keys()
    assert line.keys() == {"time", "level", "message", *ours}
