"""The docs list what the code has. test_resnet.py runs their examples."""

import re

from calibration.models.operators import OPERATORS
from guard.cli import guard
from support.outside import ROOT


def test_the_operator_list_is_exact():
    section = (ROOT / "docs/models-and-data.md").read_text().split("### Operators")[1]
    assert section.split("\n\n")[1].replace(",", " ").split() == sorted(OPERATORS)


def test_every_flag_is_documented():
    flags = {
        flag
        for command in guard.commands.values()
        for parameter in command.params
        for flag in parameter.opts
        if flag.startswith("--")
    }
    assert flags == set(re.findall(r"`(--[a-z-]+)", (ROOT / "docs/commands.md").read_text()))


def test_links_lead_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [p.parent / t for p in pages for t in re.findall(r"\]\(([\w./-]+)[#)]", p.read_text())]
    assert links
    assert [link for link in links if not link.exists()] == []
