"""A rank that times the steps of Trainer on a model of DistilGPT2's size. It never names Horovod.

Usage: time_trainer.py <samples>
"""

from __future__ import annotations

import sys
import tempfile
import time
from typing import Any

import torch
from python_ranks import report
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

BATCH, LENGTH = 2, 32
WARM_UP_STEPS = 3  # DDP rebuilds its buckets in the second.


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_arguments: Any, **_named: Any) -> None:
        self.ends.append(time.perf_counter())


def main() -> None:
    steps = WARM_UP_STEPS + int(sys.argv[1])
    torch.manual_seed(0)
    config = GPT2Config(n_layer=6)
    rows = torch.randint(config.vocab_size, (2 * BATCH * steps, LENGTH))
    data: Any = [{"input_ids": row, "labels": row} for row in rows]
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            use_cpu=True,
            per_device_train_batch_size=BATCH,
            max_steps=steps,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        model, clock = GPT2LMHeadModel(config), Clock()
        loss = (
            Trainer(model, arguments, train_dataset=data, callbacks=[clock]).train().training_loss
        )
    seconds = [end - start for start, end in zip(clock.ends, clock.ends[1:])]
    report(arguments.process_index, "step", seconds[WARM_UP_STEPS - 1 :])
    report(arguments.process_index, "loss", [loss])
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
