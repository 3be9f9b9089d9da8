"""Reading the code blocks of the manual, so that tests can run them as they are written."""

import json
import re
import shlex

from support.outside import ROOT, program
from support.running import succeed


def code_blocks(page, language):
    blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks, f"{page} has no {language} block"
    return blocks


def code_block(page, language, part):
    """The page's first block in that language that holds `part`."""
    blocks = [block for block in code_blocks(page, language) if part in block]
    assert blocks, f"{page} has no {language} block with {part!r}"
    return blocks[0]


def commands(page, part):
    """The words of each line, in the page's first shell block that holds `part`."""
    block = code_block(page, "sh", part)
    return [shlex.split(line) for line in block.replace("\\\n", " ").splitlines()]


def on_free_ports(serve):
    """The arguments for `serving`, from the words of a page's `guard serve`."""
    assert serve[:2] == ["guard", "serve"]
    return ["0" if word == "8000" else word for word in serve[2:]]


def curl(page, server):
    """The JSON with which `server` answers the page's first curl command."""
    block = code_block(page, "sh", "curl ").replace("\\\n", " ")
    _, *arguments = shlex.split(block.replace("127.0.0.1:8000", server.http))
    return json.loads(succeed(program("curl"), "--noproxy", "*", *arguments))
