"""Marks for tests that need a certain PyTorch or a certain job."""

import pytest
import torch

_VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])


def since(*version):
    return pytest.mark.skipif(version > _VERSION, reason=f"needs PyTorch {version}")


# Older ones have no build for CUDA 13 on PyPI, which the simulated runtime needs.
needs_simulated_cuda = since(2, 11)
with_async_completion = pytest.mark.parametrize("on_two_gpus", ["async"], indirect=True)

on_two_ranks = pytest.mark.parametrize(
    "on_every_rank", [2], indirect=True, ids=["2ranks"], scope="session"
)
