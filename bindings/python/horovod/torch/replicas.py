"""Takes the snapshots of a PyTorch optimizer that `horovod.common.replicas` compares."""

from __future__ import annotations

import ctypes
import functools
import io
from numbers import Real
from typing import Any, Collection, Iterable, Iterator, Mapping

import torch
from torch import Tensor
from torch.nn.parameter import Parameter, UninitializedParameter

from horovod.common.process_sets import ProcessSet
from horovod.common.replicas import (
    ROW,
    TOLERANCES,
    ReplicaMonitor,
    Sketch,
    Snapshot,
    SnapshotReader,
)
from horovod.torch.streams import is_on_gpu

_PAIR_BYTES = 16
# The number of elements that are projected at a time. This bounds the temporary memory, and on the
# CPU keeps it in the cache.
_CPU_CHUNK, _GPU_CHUNK = 256 * ROW, 8192 * ROW
_TOLERANCES = {getattr(torch, name): each for name, each in TOLERANCES.items()}


class ReplicaCheck:
    """Checks that the weights and options of one optimizer stay equal on the ranks of a set.

    Raises:
        ValueError: HOROVOD_REPLICA_CHECK has an unknown value.
    """

    def __init__(self, process_set: ProcessSet) -> None:
        self._monitor = ReplicaMonitor(
            process_set, "hvd.broadcast_parameters and hvd.broadcast_optimizer_state"
        )

    def measure(
        self, step: int, names: Mapping[Tensor, str], param_groups: Iterable[Mapping[str, Any]]
    ) -> None:
        """Take a snapshot, if one is due. It neither communicates nor waits for a GPU."""
        if self._monitor.wants_snapshot(step):
            self._monitor.offer(_start_snapshot(names, _numeric_options(param_groups)))

    def compare(self, step: int, *, name: str) -> None:
        """Compare the last snapshot, if that is due. Every rank that is not in `join` calls this.

        Raises:
            PermanentHorovodInternalError: The ranks differ, and HOROVOD_REPLICA_CHECK is "error".
        """
        if step >= self._monitor.next_comparison:
            self._monitor.compare(step, name)


def _numeric_options(param_groups: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    options = {}
    for number, group in enumerate(param_groups):
        for key, value in group.items():
            if not isinstance(value, (tuple, list)):
                if _is_number(value):
                    options[f"'{key}' of group {number}"] = value
            elif key not in ("params", "param_names"):
                for index, each in enumerate(value):
                    if _is_number(each):
                        options[f"'{key}'[{index}] of group {number}"] = each
    return options


def _is_number(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1 and not value.is_complex() and _is_readable(value)
    # Testing only `Real` is slow.
    return value is not None and isinstance(value, (float, int, Real))


def _is_readable(tensor: Tensor) -> bool:
    """Return False for a subclass such as DTensor, which may differ between ranks by design."""
    is_plain = type(tensor) in (Tensor, Parameter) or (
        not isinstance(tensor, UninitializedParameter) and type(tensor.detach()) is Tensor
    )
    return is_plain and (tensor.is_cpu or is_on_gpu(tensor)) and tensor.layout is torch.strided


@torch.no_grad()
def _start_snapshot(names: Mapping[Tensor, str], options: dict[str, Any]) -> SnapshotReader:
    gpus = set()

    def to_host(tensor: Tensor) -> Tensor:
        if not tensor.is_cpu:
            gpus.add(tensor.device)
        return tensor.to("cpu", torch.float64, non_blocking=True, copy=True)

    for label, value in options.items():
        if isinstance(value, Tensor):
            options[label] = to_host(value)
    # Project tensors of the same device and type together, since each PyTorch call has overhead.
    batches: dict[tuple[torch.device, torch.dtype], dict[str, Tensor]] = {}
    for weight, name in names.items():
        if _is_readable(weight) and weight.numel() > 0:
            real = weight if weight.dtype in _TOLERANCES else _as_real(weight)
            batches.setdefault((real.device, real.dtype), {})[name] = real
    projected = [
        (
            to_host(_project(batch.values(), *kind)),
            kind[1],
            {n: t.numel() for n, t in batch.items()},
        )
        for kind, batch in batches.items()
    ]
    copies = [torch.cuda.current_stream(gpu).record_event() for gpu in gpus]
    order = list(names.values())

    def read() -> Snapshot | None:
        if not all(event.query() for event in copies):
            return None
        sketches = {}
        for pairs, dtype, counts in projected:
            stream = io.BytesIO(ctypes.string_at(pairs.data_ptr(), _PAIR_BYTES * pairs.shape[0]))
            for name, count in counts.items():
                own_pairs = stream.read(_PAIR_BYTES * _count_rows(count))
                sketches[name] = Sketch(own_pairs, _TOLERANCES[dtype])
        return Snapshot(
            {label: float(value) for label, value in options.items()},
            {name: sketches[name] for name in order if name in sketches},
        )

    return read


def _as_real(weight: Tensor) -> Tensor:
    if weight.is_complex():
        return torch.view_as_real(weight.resolve_conj())
    return weight.dequantize() if weight.is_quantized else weight.float()


def _count_rows(elements: int) -> int:
    return (elements + ROW - 1) // ROW


def _project(tensors: Collection[Tensor], device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return the projection and the norm of each row."""
    factors = _factors(device)
    rows = sum(_count_rows(each.numel()) for each in tensors)
    # Allocate the result at once. Small results between the freed chunks would fragment the heap.
    pairs = factors.new_empty((rows, 2), dtype=torch.promote_types(dtype, factors.dtype))
    start = 0
    for pieces in _cut_into_chunks(tensors, device, dtype):
        # Not a matrix product, whose precision would depend on autocast and TF32.
        terms = torch.cat(pieces).view(-1, ROW) * factors
        end = start + terms.shape[0]
        torch.stack([terms.sum(1), torch.linalg.vector_norm(terms, dim=1)], 1, out=pairs[start:end])
        start = end
    return pairs


def _cut_into_chunks(
    tensors: Iterable[Tensor], device: torch.device, dtype: torch.dtype
) -> Iterator[list[Tensor]]:
    """Yield lists of flat pieces. The last row of each tensor is padded with zeros."""
    limit = _CPU_CHUNK if device.type == "cpu" else _GPU_CHUNK
    pieces: list[Tensor] = []
    total = 0
    for tensor in tensors:
        flat, count = tensor.flatten(), tensor.numel()
        for start in range(0, count, limit):
            if total >= limit:
                yield pieces
                pieces, total = [], 0
            pieces.append(flat[start : start + limit] if count > limit else flat)
            total += min(count - start, limit)
        if count % ROW:
            pieces.append(_zeros(-count % ROW, device, dtype))
            total += -count % ROW
    yield pieces


@functools.lru_cache(maxsize=None)
def _zeros(count: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.zeros(count, device=device, dtype=dtype)


@functools.lru_cache(maxsize=None)
def _factors(device: torch.device) -> Tensor:
    """Return pseudo-random factors of magnitude 1 to 2. They are the same on every device."""
    noise = torch.arange(ROW, device=device).square() * 7919 % 2053
    return ((noise % 2 * 2 - 1) * (noise + 2048)).float() / 2048
