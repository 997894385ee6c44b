"""Reads the fenced code blocks of the manual, so that tests can run them."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def snippets(page, language):
    """The blocks of docs/<page> that are marked as `language`, in their order."""
    text = (DOCS / page).read_text()
    blocks = re.findall(rf"^```{re.escape(language)}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
    assert blocks, f"{page} has no block of {language}"
    return blocks
