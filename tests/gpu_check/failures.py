"""Parts in which one rank dies or hangs while others' NCCL kernels wait for it, and recovery."""

import os
import re
import signal
import threading
import time
from pathlib import Path

import torch

import horovod.torch as hvd
from gpu_check.device import IS_REHEARSAL, hold, note, scratch_file
from gpu_check.training import Training, make_sgd

# No part has the time to wait this out.
HOLD_SECONDS = 600 if IS_REHEARSAL else 60
ELASTIC_STEPS, FATAL_STEP, REGROWN_STEP = 9, 3, 6


def die_soon():
    """By then the other ranks have launched their kernels."""
    threading.Timer(1, os.kill, (os.getpid(), signal.SIGKILL)).start()


def expect_abort(cause, on_last_rank):
    """The last rank's part of an allreduce never runs. The others must get an error from theirs."""
    tensor = torch.ones(1 << 20, device="cuda")
    hvd.allreduce_(tensor)
    torch.cuda.synchronize()
    is_last = hvd.rank() == hvd.size() - 1
    if not is_last:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    hvd.barrier()
    if is_last:
        hold(HOLD_SECONDS)
        hvd.allreduce_async_(tensor)
        on_last_rank()
        time.sleep(HOLD_SECONDS)
    try:
        hvd.allreduce_(tensor)
    except hvd.HorovodInternalError as error:
        message = str(error)
    else:
        raise AssertionError("an allreduce returned, though one rank's part of it never ran")
    assert re.search(cause, message), f"the error names another cause: {message}"
    # This ends only if the NCCL kernel has been aborted. The GPU must be usable after that.
    torch.cuda.synchronize()
    assert tensor.fill_(1).sum().item() == len(tensor), "the GPU computes wrongly after the abort"


def killed_rank():
    expect_abort(rf"rank {hvd.size() - 1} on \S+ was killed", die_soon)


def hung_kernel():
    expect_abort("the job stalled for", lambda: None)


def elastic_recovery():
    """Rank 1 of 3 dies inside a step. The others repeat that step, and a new worker joins them."""
    # Two or three ranks share the same batch, so the result does not depend on the job's size.
    training = Training(rows=18)
    model, has_died, sizes = training.model, scratch_file("has-died"), []
    optimizer = hvd.DistributedOptimizer(make_sgd(model), model.named_parameters())

    @hvd.elastic.run
    def train(state):
        sizes.append(hvd.size())
        while state.step < ELASTIC_STEPS:
            while state.step == REGROWN_STEP and hvd.size() < 3:
                time.sleep(0.1)
                state.check_host_updates()
            if state.step == FATAL_STEP and hvd.rank() == 1 and not has_died.exists():
                has_died.touch()
                # This gradient comes last, so the rank starts every allreduce of the step.
                model[0].weight.register_hook(lambda _: hold(HOLD_SECONDS))
                die_soon()
            optimizer.zero_grad()
            training.loss(state.step).backward()
            optimizer.step()
            state.step += 1
            state.commit()
        training.verify(range(ELASTIC_STEPS))

    train(hvd.elastic.TorchState(model, optimizer, step=0))
    assert hvd.rank() > 0 or len(sizes) > 1, "the job was never reset"
    note(f"The job had {', then '.join(map(str, sizes))} ranks")


def resume():
    """A second state loads what the first has written, as a restarted script's would."""
    folder = Path(os.environ["HOROVOD_RESUME_DIR"])

    @hvd.elastic.run
    def train(state, training, steps):
        began = state.step
        for state.step in range(began + 1, steps + 1):
            state.optimizer.zero_grad()
            training.loss(state.step - 1).backward()
            state.optimizer.step()
            hold(0.05)  # The snapshot is late, and the thread that writes it must wait.
            state.commit()
        return began

    with torch.cuda.stream(torch.cuda.Stream()):
        for first_run, wrap in (0, hvd.DistributedOptimizer), (2, hvd.ShardedOptimizer):
            for steps, expected_start in (3, 0), (6, 3):
                training = Training()
                state = hvd.elastic.TorchState(training.model, training.distribute(wrap), step=0)
                assert train(state, training, steps) == expected_start
                hvd.barrier()
                if hvd.rank() == 0 and expected_start == 0:
                    (folder / f"run-{first_run}/finished").unlink()
                    (folder / f"run-{first_run}").rename(folder / f"run-{first_run + 1}")
            training.verify(range(6))
