"""The examples that continue the script in docs/guides/scaling.md, one after another in one job."""

import re

from doc_snippets import run_on_ranks, snippets


def test_each_example_lowers_the_loss(tmp_path):
    (beginning,) = snippets("guides/scaling.md", "python")
    (sharding,) = snippets("guides/sharding.md", "python")
    one_bit, _ = snippets("guides/one-bit.md", "python")
    _, ddp, fsdp = snippets("guides/torch-distributed.md", "python")
    examples = sharding, one_bit, ddp, fsdp
    output = run_on_ranks(tmp_path, *(beginning + each for each in examples))
    losses = list(map(float, re.findall(r"loss (\S+)", output)))
    assert len(losses) == 2 * len(examples)
    assert max(losses) < 0.05  # Each begins at about 1.
