"""What one worker takes of a node."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple

from horovod.ray.arguments import check_amount, check_count

_PARTS = 10_000  # Ray counts resources in these, and 1 // 0.1 would be 9.


class Demand(NamedTuple):
    """Ray's logical resources."""

    cpus: float
    gpus: int

    @classmethod
    def read(cls, cpus: Any, use_gpu: bool, gpus: Any, unit: str) -> Demand:
        """Check the arguments `cpus_per_<unit>`, `use_gpu` and `gpus_per_<unit>`."""
        if gpus and not use_gpu:
            raise ValueError(f"gpus_per_{unit} needs use_gpu=True")
        if isinstance(gpus, float) and gpus.is_integer():  # As Ray's own figures are.
            gpus = int(gpus)
        count = check_count(f"gpus_per_{unit}", 1 if gpus is None else gpus) if use_gpu else 0
        return cls(0 if count and cpus == 0 else check_amount(f"cpus_per_{unit}", cpus), count)

    def bundle(self, workers: int = 1) -> dict[str, float]:
        """Return the resources of so many workers."""
        amounts = {"CPU": self.cpus, "GPU": self.gpus}
        return {name: amount * workers for name, amount in amounts.items() if amount}

    def slots_in(self, resources: Mapping[str, float]) -> int:
        """Return how many workers a node with these has room for."""
        return min(
            round(resources.get(name, 0) * _PARTS) // max(1, round(amount * _PARTS))
            for name, amount in self.bundle().items()
        )
