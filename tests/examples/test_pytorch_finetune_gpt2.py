"""The fine-tuning example on two ranks, with a resume, beside plain PyTorch in one process."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from launcher_harness import HOROVODRUN
from transformers import AutoModelForCausalLM

EXAMPLE = Path(__file__).parents[2] / "examples" / "pytorch_finetune_gpt2.py"
MODEL = "distilbert/distilgpt2"
HANG_GUARD = 600
LENGTH, BATCH_SIZE, STEPS = 12, 4, 4
# So short that a few steps learn it, and a step that went wrong shows in the next loss.
TEXT = "Round and round the ragged rock the ragged rascal ran, and every rank ran after him. " * 2


def run_on_two_ranks(text, checkpoint, steps):
    """Returns the step, the loss and the gradient norm of each line."""
    options = {"text": text, "checkpoint": checkpoint, "steps": steps}
    options.update({"length": LENGTH, "batch-size": BATCH_SIZE})
    output = subprocess.check_output(
        [
            HOROVODRUN,
            "-np",
            "2",
            sys.executable,
            EXAMPLE,
            *(f"--{key}={value}" for key, value in options.items()),
        ],
        stdin=subprocess.DEVNULL,
        text=True,
        timeout=HANG_GUARD,
    )
    lines = re.findall(r"Step (\d+): loss (\S+), gradient norm (\S+)", output)
    return [tuple(map(float, line)) for line in lines]


def run_plain_pytorch(text):
    example = runpy.run_path(str(EXAMPLE))
    sequences = example["load_sequences"](MODEL, text, LENGTH)
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    optimizer = torch.optim.AdamW(model.parameters())
    lines = []
    for step in range(1, STEPS + 1):
        optimizer.param_groups[0]["lr"] = 1e-4 * step / 4
        tokens = example["draw_batch"](sequences, step, BATCH_SIZE)
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        lines.append((step, loss.item(), norm.item()))
    return lines


@pytest.mark.slow
def test_the_loss_follows_one_process_across_a_resume(tmp_path):
    text, checkpoint = tmp_path / "text.txt", tmp_path / "checkpoint.pt"
    text.write_text(TEXT)
    try:
        lines = run_on_two_ranks(text, checkpoint, 2) + run_on_two_ranks(text, checkpoint, STEPS)
        state = torch.load(checkpoint, mmap=True)["optimizer"]["state"]
        assert {int(each["step"]) for each in state.values()} == {STEPS}
    finally:
        checkpoint.unlink(missing_ok=True)  # A gigabyte, in a folder that pytest keeps.
    steps, losses, norms = zip(*lines)
    _, expected_losses, expected_norms = zip(*run_plain_pytorch(text))
    assert steps == (1, 2, 3, 4)
    # Weights that differ in their last bits may round to different bfloat16 values.
    assert losses == pytest.approx(expected_losses, rel=0.03)
    assert norms == pytest.approx(expected_norms, rel=0.1)
    assert losses[-1] < 0.8 * losses[0]
