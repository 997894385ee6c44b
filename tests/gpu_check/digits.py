"""Writes the example's digits as MNIST's four files, so that the bundle needs no mlxtend."""

import struct
import sys
from pathlib import Path

import torch
from pytorch_mnist import load_mlxtend


def write_idx(path, values):
    header = bytes([0, 0, 8, values.dim()]) + struct.pack(f">{values.dim()}I", *values.shape)
    path.write_bytes(header + values.to(torch.uint8).numpy().tobytes())


for part, dataset in zip(("train", "t10k"), load_mlxtend()):
    images, labels = dataset.tensors
    write_idx(Path(sys.argv[1], f"{part}-images-idx3-ubyte"), (images[:, 0] * 255).round())
    write_idx(Path(sys.argv[1], f"{part}-labels-idx1-ubyte"), labels)
