"""The examples of docs/scaling.md, one after another in one job."""

import re

from doc_snippets import run_on_ranks, snippets


def test_each_example_lowers_the_loss(tmp_path):
    beginning, *examples = snippets("scaling.md", "python")
    output = run_on_ranks(tmp_path, *(beginning + each for each in examples))
    losses = list(map(float, re.findall(r"loss (\S+)", output)))
    assert len(losses) == 2 * len(examples)
    assert max(losses) < 0.05  # Each begins at about 1.
