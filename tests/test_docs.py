"""The docs list what the code has. test_resnet.py and test_examples.py run their examples."""

import re

from calibration.graph.ops import OPERATORS
from guard.cli import guard
from support.outside import ROOT


def test_the_operator_list_is_exact():
    parts = (ROOT / "docs/models.md").read_text().split("## Operators")[1].split("\n\n")
    domains = {"": parts[2], "ai.onnx.ml.": parts[4], "com.microsoft.": parts[6]}
    listed = [d + name for d, part in domains.items() for name in part.replace(",", " ").split()]
    assert listed == sorted(OPERATORS)


def test_every_flag_is_documented():
    flags = {
        flag
        for command in guard.commands.values()
        for parameter in command.params
        for flag in (*parameter.opts, *parameter.secondary_opts)
        if flag.startswith("--")
    }
    assert flags == set(re.findall(r"`(--[a-z_-]+)", (ROOT / "docs/commands.md").read_text()))


def test_links_lead_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [
        (p, *m) for p in pages for m in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", p.read_text())
    ]
    assert links
    for page, path, anchor in links:
        headings = re.findall(r"^#+ (.+)", (page.parent / (path or page.name)).read_text(), re.M)
        anchors = [
            re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
        ]
        assert anchor in ("", *anchors), (page.name, path, anchor)
