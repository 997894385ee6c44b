"""Trains the network of pytorch_mnist.py while workers come and go.

    echo localhost:2 > hosts.txt
    horovodrun -np 2 --min-np 1 --host-discovery-script 'cat hosts.txt' \\
        python examples/pytorch_mnist_elastic.py --epochs 50

Meanwhile, change the number in hosts.txt, or kill a worker. The comments that start with "Elastic"
mark all that differs from the script for a fixed number of ranks.
"""

from __future__ import annotations

import argparse
import math
import sys

import torch
from pytorch_mnist import (
    DataError,
    evaluate,
    load_idx,
    load_mlxtend,
    make_model,
    parse_arguments,
    report,
)
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import horovod.torch as hvd

# A commit copies the state, and a failure loses the steps since the last one.
STEPS_PER_COMMIT = 10


def main() -> None:
    args = parse_arguments()
    try:
        training_set, held_out_set = load_idx(args.data_dir) if args.data_dir else load_mlxtend()
    except DataError as error:
        sys.exit(f"error: {error}")

    # Elastic: no collective may come between `init` and `train`. A worker that joins later runs
    # these lines alone, while the others are already waiting for it in `train`.
    hvd.init()
    torch.manual_seed(args.seed + hvd.rank())
    model = make_model()
    adam = torch.optim.Adam(model.parameters())
    optimizer = hvd.DistributedOptimizer(adam, named_parameters=model.named_parameters())
    # Elastic: this sampler can share out the rest of an epoch among other ranks.
    sampler = hvd.elastic.ElasticSampler(training_set, seed=args.seed)
    # Elastic: all that must survive. Every worker gets rank 0's, so nothing else is broadcast.
    state = hvd.elastic.TorchState(model, optimizer, sampler=sampler, epoch=0)

    accuracy = train(state, training_set, held_out_set, args)
    report(f"Accuracy on {len(held_out_set)} held-out images: {accuracy:.2%}")


# Elastic: this function starts again whenever the workers change, and goes on where `state` says.
@hvd.elastic.run
def train(
    state: hvd.elastic.TorchState,
    training_set: TensorDataset,
    held_out_set: TensorDataset,
    args: argparse.Namespace,
) -> float:
    report(f"Training with {hvd.size()} rank(s), after {state.epoch} epoch(s)")
    # Elastic: whatever depends on the size is set here.
    for group in state.optimizer.param_groups:
        group["lr"] = args.lr * math.sqrt(hvd.size())
    batches = DataLoader(training_set, batch_size=args.batch_size, sampler=state.sampler)

    state.model.train()
    while state.epoch < args.epochs:
        for index, (images, labels) in enumerate(batches):
            state.optimizer.zero_grad()
            cross_entropy(state.model(images), labels).backward()
            state.optimizer.step()
            # Elastic: note the progress, and commit it now and then. Workers join at a commit.
            state.sampler.record_batch(index, args.batch_size)
            if (index + 1) % STEPS_PER_COMMIT == 0:
                state.commit()
        state.epoch += 1
        state.sampler.set_epoch(state.epoch)
        report(f"Epoch {state.epoch}/{args.epochs}")
        state.commit()
    return evaluate(state.model, held_out_set)


if __name__ == "__main__":
    main()
