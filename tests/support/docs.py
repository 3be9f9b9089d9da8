import re
import shlex

from support.outside import ROOT


def code_blocks(page, language):
    blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks, f"{page} has no {language} block"
    return blocks


def commands(page, part):
    """The words of each line, in the page's first shell block that holds `part`."""
    block = next(block for block in code_blocks(page, "sh") if part in block)
    return [shlex.split(line) for line in block.replace("\\\n", " ").splitlines()]
