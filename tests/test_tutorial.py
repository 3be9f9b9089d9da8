"""docs/tutorial.md, as it is written, but for the installation, the ports and the alerts' wait."""

import re
import runpy
import subprocess
from pathlib import Path

import pandas as pd
import pytest

from support.docs import code_block, code_blocks, commands, curl, on_free_ports
from support.outside import ROOT, program
from support.rest import outputs_of
from support.running import eventually, free_port, run, serving
from support.watching import Watchers

pytestmark = pytest.mark.slow

PAGE = "docs/tutorial.md"


def wording(text):
    """The text without its line breaks and figures, which differ between builds of torch."""
    return re.sub(r"\d[\d.,]*", "N", " ".join(text.split()))


def assert_shown(out, part):
    """Each paragraph of the page's sample output that holds `part` is in `out`."""
    for paragraph in code_block(PAGE, "text", part).split("\n\n"):
        assert wording(paragraph) in wording(out)


def test_the_tutorial_leads_to_a_flag_an_alert_and_an_audit(guard, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def step(part):
        ((_, *arguments),) = commands(PAGE, part)
        code, out, err = guard(*(server.grpc if a == "127.0.0.1:8001" else a for a in arguments))
        assert (code, "WARNING" in err) == (0, False), err
        return out

    (rules,) = (words[1] for words in commands(PAGE, "pip install") if words[0] == "cp")
    text = (ROOT / rules).read_text()
    assert re.search(r"alert: GuardBrittleRateHigh\n.*\n +for: 2m\n", text)  # As the page says.
    Path("rules.yml").write_text(text.replace("for: 2m", "for: 1s"))

    ((_, script),) = commands(PAGE, "python train")
    Path(script).write_text(code_blocks(PAGE, "python")[0])
    runpy.run_path(script)
    assert_shown(step("guard calibrate"), "The promise")
    assert Path("digits.report.html").exists()

    ((_, *flags),) = commands(PAGE, "prometheus --config")
    address = f"127.0.0.1:{free_port()}"
    start = [program("prometheus"), *(flag.replace("127.0.0.1:9099", address) for flag in flags)]
    prometheus = Watchers(address, [])

    def ask(series):
        ((_, *arguments),) = commands(PAGE, f"9099 {series}")
        words = (word.replace("127.0.0.1:9099", address) for word in arguments)
        return run(program("promtool"), *words).stdout

    with serving(*on_free_ports(commands(PAGE, "guard serve")[0])) as server:
        reply = outputs_of(curl(PAGE, server))
        assert (reply["guard_prediction"], reply["guard_brittle"]) == (4, True)
        assert reply["guard_margin"] == pytest.approx(0.03, abs=0.01)

        config = code_blocks(PAGE, "yaml")[0].replace("127.0.0.1:8002", server.metrics)
        Path("prometheus.yml").write_text(config)
        with subprocess.Popen(start) as process:
            try:
                eventually(lambda: "=> 1" in ask("up"), 60)
                step("live.csv")
                assert pd.read_csv("live.csv")["brittle"].mean() == pytest.approx(0.15, abs=0.04)
                judged = "count_over_time(model:guard_margin_shift:limit[1h]) >= 2"
                eventually(lambda: prometheus.query(judged))
                assert not prometheus.query("last_over_time(ALERTS[1h])")

                step("faded.csv")
                assert 0.4 < pd.read_csv("faded.csv")["brittle"].mean() < 0.55
                expected = ["GuardBrittleRateHigh"] * 2 + ["GuardMarginShift"] * 2
                firing = re.compile(r'alertname="(\w+)", alertstate="firing"')
                eventually(lambda: sorted(firing.findall(ask("ALERTS"))) == expected)

                eventually(lambda: server.metric("guard_capture_rows") == 1 + 2 * 597, 90)
                assert_shown(step("guard audit"), "Passed")
                eventually(lambda: prometheus.query("guard_audit_failed == 0"))
            finally:
                process.terminate()
