"""What is measured, and the speed-up over torch.distributed that each case has to reach."""

from __future__ import annotations

from typing import NamedTuple


class Workload(NamedTuple):
    title: str
    ranks: int
    # The number of elements of each float32 tensor. Several are reduced asynchronously.
    lengths: list[int]
    # How many calls one sample times. Each multiplies the values by `ranks`, so float32 limits it.
    calls: int
    target: float
    in_place: bool = True


def resnet50_lengths() -> list[int]:
    """Return the sizes of ResNet-50's 161 parameters, in the order that backward reaches them."""

    def convolution_and_norm(inputs: int, outputs: int, side: int) -> list[int]:
        return [outputs * inputs * side * side, outputs, outputs]

    lengths = convolution_and_norm(3, 64, 7)
    channels = 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for _ in range(blocks):
            lengths += convolution_and_norm(channels, width, 1)
            lengths += convolution_and_norm(width, width, 3)
            lengths += convolution_and_norm(width, 4 * width, 1)
            if channels != 4 * width:  # The shortcut needs a projection.
                lengths += convolution_and_norm(channels, 4 * width, 1)
            channels = 4 * width
    lengths += [1000 * channels, 1000]
    return lengths[::-1]


WORKLOADS = [
    Workload("4 B", ranks=2, lengths=[1], calls=100, target=15),
    Workload("4 B, to a new tensor", ranks=2, lengths=[1], calls=100, target=15, in_place=False),
    Workload("4 MiB", ranks=2, lengths=[2**20], calls=20, target=3),
    Workload("ResNet-50's 161 gradients", ranks=2, lengths=resnet50_lengths(), calls=2, target=3),
    Workload("4 B", ranks=8, lengths=[1], calls=30, target=1),
]
