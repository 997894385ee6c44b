"""Re-exports the helpers that broadcast state and objects, under Horovod's module name."""

from horovod.common.objects import allgather_object, broadcast_object
from horovod.torch.model_state import broadcast_parameters
from horovod.torch.optimizer_state import broadcast_optimizer_state

__all__ = [
    "allgather_object",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
]
