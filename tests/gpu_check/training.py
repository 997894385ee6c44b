"""Parts that train on the GPUs, and compare with one process that gets all ranks' rows."""

import contextlib
import functools
import io
import os
import re
import sys
import zlib

import torch
from torch import nn

import horovod.torch as hvd
from gpu_check.device import IS_REHEARSAL, note, process_group
from gpu_check.marks import LeftOutError

# The middle layer's gradient is too large to be fused, and the ranks' shards are uneven.
WIDTH = 67 if IS_REHEARSAL else 1501
STEPS, ROWS_PER_RANK, OUTPUTS = 6, 6, 5
# These limit a parameter's error, relative to how far it has moved. Rounding and the order of sums
# cause a small fraction of that, and one rank's missing gradient causes several times as much.
FLOAT32_TOLERANCE, FLOAT16_TOLERANCE = 2e-3, 2e-2


# The models are smooth, since rounding could flip a ReLU and so change a whole gradient.
def make_perceptron():
    layers = nn.Linear(31, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Tanh()
    return nn.Sequential(*layers, nn.Linear(WIDTH, OUTPUTS))


def make_convolutions(norm=nn.Identity):
    layers = nn.Conv2d(3, 8, 3, bias=False), norm(8), nn.Tanh(), nn.Conv2d(8, 16, 3), nn.Tanh()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * 4 * 4, OUTPUTS))


def make_sgd(model):
    """Unlike Adam, it shows a gradient of the wrong scale, and does not amplify rounding."""
    return torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)


class Training:
    """A regression on random data. Each rank's model starts with weights of its own."""

    def __init__(self, make_model=make_perceptron, row_shape=(31,), rows=None):
        self._make_model, self._row_shape = make_model, row_shape
        self._rows = rows or ROWS_PER_RANK * hvd.size()
        self.model = self._seeded_model(hvd.rank()).cuda()

    def _seeded_model(self, seed):
        torch.manual_seed(seed)
        return self._make_model()

    def _batch(self, step):
        generator = torch.Generator().manual_seed(100 + step)
        shapes = self._row_shape, (OUTPUTS,)
        return [torch.randn(self._rows, *shape, generator=generator) for shape in shapes]

    def distribute(self, wrap=hvd.DistributedOptimizer, **options):
        hvd.broadcast_parameters(self.model.state_dict(), root_rank=0)
        return wrap(make_sgd(self.model), self.model.named_parameters(), **options)

    def loss(self, step, forward=None):
        inputs, targets = (each.chunk(hvd.size())[hvd.rank()].cuda() for each in self._batch(step))
        return ((forward or self.model)(inputs).float() - targets).square().mean()

    def run(self, optimizer, forward=None, tolerance=FLOAT32_TOLERANCE):
        for step in range(STEPS):
            optimizer.zero_grad()
            self.loss(step, forward).backward()
            optimizer.step()
        self.verify(range(STEPS), tolerance)

    def verify(self, steps, tolerance=FLOAT32_TOLERANCE):
        """Compares with these steps in float64 on the CPU, and with the other ranks."""
        initial, reference = (self._seeded_model(0).double() for _ in range(2))
        optimizer = make_sgd(reference)
        for step in steps:
            inputs, targets = (each.double() for each in self._batch(step))
            optimizer.zero_grad()
            (reference(inputs) - targets).square().mean().backward()
            optimizer.step()
        checksum = 0
        for name, weights in self.model.state_dict().items():
            whole = weights.full_tensor() if hasattr(weights, "full_tensor") else weights
            actual, expected = whole.cpu().contiguous(), reference.state_dict()[name].double()
            error = (actual - expected).norm() / (expected - initial.state_dict()[name]).norm()
            print(f"{name} is off by {error:.1e} of its change")
            assert error < tolerance, f"{name} is off by {error:.1e} of its change"
            checksum = zlib.crc32(actual.numpy().tobytes(), checksum)
        assert len(set(hvd.allgather_object(checksum))) == 1, "the ranks' weights differ"


def plain():
    training = Training()
    training.run(training.distribute())


def compression():
    training = Training()
    training.run(training.distribute(compression=hvd.Compression.fp16), None, FLOAT16_TOLERANCE)


def mixed_precision():
    """In one step only the last rank overflows, and all ranks must skip that step."""
    training, first_scale, bad_step = Training(), 1024.0, 2
    optimizer = training.distribute()
    scaler = getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)(init_scale=first_scale)
    for step in range(STEPS):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16):
            loss = training.loss(step)
        overflows = step == bad_step and hvd.rank() == hvd.size() - 1
        scaler.scale(loss * 1e8 if overflows else loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == first_scale / 2, f"the scale has become {scaler.get_scale()}"
    training.verify([step for step in range(STEPS) if step != bad_step], FLOAT16_TOLERANCE)


def channels_last():
    training = Training(make_convolutions, row_shape=(3, 8, 8))
    model = training.model.to(memory_format=torch.channels_last)
    training.run(
        training.distribute(), lambda x: model(x.contiguous(memory_format=torch.channels_last))
    )
    gradient = model[3].weight.grad
    assert gradient.is_contiguous(memory_format=torch.channels_last), "a gradient lost its layout"


def sharded_at_stage_1():
    training = Training()
    training.run(training.distribute(hvd.ShardedOptimizer, stage=1))


def sharded_at_stage_2():
    for offload in False, True:
        training = Training()
        training.run(training.distribute(hvd.ShardedOptimizer, stage=2, offload=offload))


def sync_batch_norm():
    """The reference has PyTorch's own layer, which sees the whole batch."""
    training = Training(functools.partial(make_convolutions, nn.BatchNorm2d), row_shape=(3, 8, 8))
    training.model[1] = hvd.SyncBatchNorm(8).cuda()
    training.run(training.distribute())


@contextlib.contextmanager
def group_on_hvd():
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(process_group("hvd"))
        except RuntimeError as error:
            if "needs PyTorch" in str(error):
                raise LeftOutError(error) from None
            raise
        yield


def ddp_on_hvd():
    with group_on_hvd():
        training = Training()
        ddp = nn.parallel.DistributedDataParallel(training.model)
        training.run(make_sgd(ddp), ddp)


def fsdp2_on_hvd():
    with group_on_hvd():
        from torch.distributed.fsdp import fully_shard

        training = Training()
        model = training.model
        hvd.broadcast_parameters(model.state_dict(), root_rank=0)
        mesh = torch.distributed.init_device_mesh("cuda", (hvd.size(),))
        for each in model[0], model[2], model:
            fully_shard(each, mesh=mesh)
        training.run(make_sgd(model))


def compiled():
    backend = "aot_eager" if IS_REHEARSAL else "inductor"
    if IS_REHEARSAL:
        note("Inductor is left out, since its kernels need a real GPU. The backend is aot_eager")
    # The second mode replays CUDA graphs, whose gradients are in memory that each step reuses.
    for mode in [None] if IS_REHEARSAL else [None, "reduce-overhead"]:
        training = Training()
        forward = torch.compile(training.model, backend=backend, mode=mode)
        training.run(training.distribute(), forward)

    @torch.compile(backend=backend)
    def with_allreduce(values):
        return hvd.allreduce(values * 2, op=hvd.Sum) + 1

    for step in range(3):
        values = torch.arange(1000.0) + step
        result = with_allreduce((values + hvd.rank()).cuda())
        expected = sum(2 * (values + rank) for rank in range(hvd.size())) + 1
        torch.testing.assert_close(result.cpu(), expected)


def mnist():
    """Runs examples/pytorch_mnist.py as it is."""
    import pytorch_mnist

    # The example reaches about 96%, and the GPU's random numbers move that by a point or so.
    options, least_accuracy = (["--epochs=1", "--batch-size=64"], 80) if IS_REHEARSAL else ([], 93)
    if digits := os.environ.get("GPU_CHECK_DIGITS"):
        options.append(f"--data-dir={digits}")
    sys.argv[1:] = options
    before = torch.cuda.memory_stats().get("allocation.all.allocated", 0)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        pytorch_mnist.main()
    print(output.getvalue(), end="")
    assert torch.cuda.memory_stats()["allocation.all.allocated"] > before, "it used no GPU"
    if hvd.rank() == 0:
        line, accuracy = re.search(r"(Accuracy .*: ([\d.]+)%)", output.getvalue()).groups()
        note(line)
        assert float(accuracy) >= least_accuracy, f"the accuracy is below {least_accuracy}%"
