"""The log keeps only listed fields, so that it holds no input. None of ours may be lost by that."""

import json
import logging
import re

from guard.server.logs import JsonFormatter
from support.outside import ROOT


def test_every_field_that_the_server_logs_reaches_the_line_and_no_other():
    source = "".join(path.read_text() for path in (ROOT / "guard").rglob("*.py"))
    given = re.findall(r"extra={(.*)}", source)
    ours = dict.fromkeys(re.findall(r'"(\w+)":', " ".join(given)), "given")
    record = logging.makeLogRecord({"name": "guard.test", "levelname": "INFO", "row": [1]} | ours)
    line = json.loads(JsonFormatter().format(record))
    assert {"model", "cause", "flag"} <= ours.keys()
    assert line.keys() == {"time", "level", "message", *ours}
