"""Read the examples in the manual, so that tests can execute them."""

import re

from support.system import PROJECT


def read_section(page, heading=None):
    """Return the text of `page` in docs/, or only its second-level section `heading`."""
    text = (PROJECT / "docs" / page).read_text()
    if heading is None:
        return text
    return text.split(f"\n## {heading}\n")[1].split("\n## ")[0]


def read_code_blocks(page, language, heading=None):
    blocks = re.findall(rf"```{language}\n(.*?)```", read_section(page, heading), re.DOTALL)
    assert blocks, f"{page} has no {language} block"
    return blocks
