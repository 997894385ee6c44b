"""The examples of docs/scaling.md, one after another in one job."""

import re
import sys

from doc_snippets import snippets
from launcher_harness import HANG_GUARD, run
from own_job import clean_environment


def test_each_example_lowers_the_loss(tmp_path):
    beginning, *examples = snippets("scaling.md", "python")
    (tmp_path / "example.py").write_text("".join(beginning + each for each in examples))
    job = "-np", "2", sys.executable, "example.py"
    result = run(*job, cwd=tmp_path, env=clean_environment(), text=True, timeout=2 * HANG_GUARD)
    assert result.returncode == 0, result.stderr
    losses = list(map(float, re.findall(r"loss (\S+)", result.stdout)))
    assert len(losses) == 2 * len(examples)
    assert max(losses) < 0.05  # Each begins at about 1.
