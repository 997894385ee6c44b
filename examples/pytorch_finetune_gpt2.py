"""Fine-tunes a pretrained language model from Hugging Face on a text, with any number of ranks.

    pip install transformers
    horovodrun -np 2 python examples/pytorch_finetune_gpt2.py --checkpoint gpt2.pt

Run it again with more --steps, and it resumes. A step sees the same sequences however many ranks
share them, so the loss follows that of one process. The comments that start with "Horovod" mark
all that differs from a script for one.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from transformers import AutoModelForCausalLM, AutoTokenizer

import horovod.torch as hvd


def main() -> None:
    args = parse_arguments()
    # Horovod: join the job.
    hvd.init()
    if args.batch_size % (hvd.size() * args.passes):
        sys.exit(
            f"error: --batch-size {args.batch_size} does not divide into "
            f"{hvd.size()} rank(s) of {args.passes} passes"
        )
    sequences = load_sequences(args.model, args.text, args.length)
    # It comes with dropout off, which would differ with the number of ranks.
    model = AutoModelForCausalLM.from_pretrained(args.model)
    adamw = torch.optim.AdamW(model.parameters(), lr=args.lr)
    # Horovod: average the gradients over the ranks, once for all the passes of a step.
    optimizer = hvd.DistributedOptimizer(
        adamw, model.named_parameters(), backward_passes_per_step=args.passes
    )
    scheduler = LambdaLR(optimizer, lambda step: min(1, (step + 1) / args.warm_up))
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    # Horovod: only rank 0 needs the checkpoint, and gives the others its state.
    if hvd.rank() == 0 and args.checkpoint and args.checkpoint.exists():
        load_checkpoint(args.checkpoint, parts)
        print(f"Resuming after step {scheduler.last_epoch}")
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    scheduler.load_state_dict(hvd.broadcast_object(scheduler.state_dict(), root_rank=0))

    for step in range(scheduler.last_epoch + 1, args.steps + 1):
        # Horovod: each rank takes its own share of the batch.
        share = draw_batch(sequences, step, args.batch_size).chunk(hvd.size())[hvd.rank()]
        loss, norm = train_step(model, optimizer, share.chunk(args.passes), args.clip)
        scheduler.step()
        # Horovod: one rank speaks and saves for all.
        if hvd.rank() == 0:
            print(f"Step {step}: loss {loss:.4f}, gradient norm {norm:.4f}", flush=True)
            if args.checkpoint and (step % args.save_every == 0 or step == args.steps):
                save_checkpoint(args.checkpoint, parts)


def train_step(
    model: nn.Module, optimizer: Optimizer, batches: tuple[Tensor, ...], clip: float
) -> tuple[float, float]:
    optimizer.zero_grad()
    total = torch.zeros(())
    for tokens in batches:
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(tokens, labels=tokens).loss / len(batches)
        loss.backward()
        total += loss.detach()
    # This waits for the gradients of all ranks, and so clips their average.
    norm = nn.utils.clip_grad_norm_(model.parameters(), clip)
    optimizer.step()
    # Horovod: average a metric over the ranks.
    return hvd.allreduce(total, name="loss").item(), norm.item()


def load_sequences(model: str, path: Path | None, length: int) -> Tensor:
    """Return the text's tokens, in rows of this length."""
    try:
        text = path.read_text("utf-8") if path else "\n".join(topics.values())
    except (OSError, UnicodeError) as error:
        sys.exit(f"error: cannot read --text {path}: {error}")
    tokens = torch.tensor(AutoTokenizer.from_pretrained(model)(text, verbose=False).input_ids)
    if len(tokens) < length:
        sys.exit(f"error: the text has {len(tokens)} tokens, fewer than --length {length}")
    return tokens.unfold(0, length, length)


def draw_batch(sequences: Tensor, step: int, size: int) -> Tensor:
    """Depends only on the step, so a checkpoint needs no random state."""
    generator = torch.Generator().manual_seed(step)
    return sequences[torch.randint(len(sequences), (size,), generator=generator)]


def save_checkpoint(path: Path, parts: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # A job that is killed while it writes still has the last one.
    partial = path.with_name(f"{path.name}.partial")
    torch.save({name: part.state_dict() for name, part in parts.items()}, partial)
    partial.replace(path)


def load_checkpoint(path: Path, parts: dict[str, Any]) -> None:
    for name, state in torch.load(path).items():
        parts[name].load_state_dict(state)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    add("--text", type=Path, help="a UTF-8 file; without one, Python's built-in language reference")
    add("--steps", type=positive, default=30, help="optimizer steps, counting earlier runs")
    add("--batch-size", type=positive, default=8, help="sequences in a step, over all ranks")
    add("--passes", type=positive, default=2, help="backward passes of each rank in a step")
    add("--length", type=positive, default=64, help="tokens in a sequence")
    add("--lr", type=float, default=1e-4, help="the learning rate")
    add("--warm-up", type=positive, default=4, help="steps until the learning rate is reached")
    add("--clip", type=float, default=1.0, help="the greatest norm of the gradient")
    add("--checkpoint", type=Path, help="where to save, and to resume from")
    add("--save-every", type=positive, default=100, help="steps between checkpoints")
    args = parser.parse_args()
    if args.length < 2:
        parser.error("--length must be at least 2, for there to be a token to predict")
    return args


if __name__ == "__main__":
    main()
