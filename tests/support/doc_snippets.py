"""Reads the fenced code blocks of the manual, so that tests can run them."""

import re
import sys
from pathlib import Path

from launcher_harness import HANG_GUARD, run
from own_job import clean_environment

DOCS = Path(__file__).parents[2] / "docs"


def snippets(page, language, heading=None):
    """The blocks of docs/<page>, or of one section, that are marked as `language`, in order."""
    text = (DOCS / page).read_text()
    if heading is not None:
        text = _section(text, heading)
    blocks = re.findall(rf"^```{re.escape(language)}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
    assert blocks, f"{page} has no block of {language}"
    return blocks


def _section(text, heading):
    """The text from this heading to the next one of any level."""
    # Code blocks are matched too, so that a comment in one is not taken for a heading.
    marks = re.finditer(r"^```.*?^```$|^#+ ([^\n]*)$", text, re.MULTILINE | re.DOTALL)
    starts = [(mark[1], mark.start()) for mark in marks if mark[1]] + [(None, len(text))]
    index = [title for title, _ in starts].index(heading)
    return text[starts[index][1] : starts[index + 1][1]]


def run_on_ranks(folder, *pieces, ranks=2, **variables):
    """The output of a job that runs these pieces of Python one after another."""
    (folder / "example.py").write_text("\n".join(pieces))
    job = "-np", str(ranks), sys.executable, "example.py"
    environment = clean_environment(**variables)
    result = run(*job, cwd=folder, env=environment, text=True, timeout=2 * HANG_GUARD)
    assert result.returncode == 0, result.stderr
    return result.stdout
