"""The part of a 1-bit optimizer that keeps its state: saving, loading and broadcasting."""

from __future__ import annotations

from typing import Any, ClassVar

from torch import Tensor
from torch.optim import Optimizer

from horovod.common.layout import rank
from horovod.common.process_sets import ProcessSet
from horovod.torch.compiling import eager
from horovod.torch.one_bit import checkpoint
from horovod.torch.one_bit.checkpoint import is_compressing
from horovod.torch.one_bit.error_buffers import no_errors
from horovod.torch.one_bit.error_transfer import gather_errors, scatter_errors
from horovod.torch.one_bit.kernels import sum_of_squares
from horovod.torch.one_bit.options import check_options, check_parameter
from horovod.torch.one_bit.ownership import Place
from horovod.torch.one_bit.peers import Peers
from horovod.torch.optimizer_state import broadcast_plain_state


class StatefulOptimizer(Optimizer):
    """`state` is the same on all ranks, and the error buffers are beside it."""

    _format: ClassVar[checkpoint.Format]

    def __init__(self, params: Any, defaults: dict[str, Any], process_set: ProcessSet) -> None:
        if not isinstance(process_set, ProcessSet):
            raise TypeError(f"process_set must be a ProcessSet, not {type(process_set).__name__}")
        self.process_set = process_set
        self._errors = no_errors()
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters like the base class. They have a warm-up of their own."""
        super().add_param_group(param_group)
        try:
            check_options(self.param_groups[-1], self.defaults)
            for parameter in self.param_groups[-1]["params"]:
                if parameter.requires_grad:
                    check_parameter(parameter)
        except ValueError:
            self.param_groups.pop()
            raise

    @eager
    def consolidate_state_dict(self, to: int = 0) -> None:
        """Gather all error buffers on the rank `to`, for its `state_dict` until the next step.

        Every member of the process set calls this. `to` is a member's rank in the job.
        """
        peers = Peers(self.process_set)
        if self.process_set.included() and to not in (self.process_set.ranks or ()):
            raise ValueError(f"to={to!r} is none of the ranks {self.process_set.ranks}")
        peers.check_progress(self._progress())
        self._errors = gather_errors(self._errors, self._compressed_counts(), peers, to)

    @eager
    def state_dict(self) -> dict[str, Any]:
        """Return the state, with the error buffers that this rank has. It waits for no other."""
        errors, counts = self._errors, self._compressed_counts()
        shares = {at: errors.share_for(Place(at, errors.members), counts) for at in errors.shares}
        header = checkpoint.write(self._format, errors._replace(shares=shares))
        return {**super().state_dict(), checkpoint.KEY: header}

    @eager
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state dict that any rank of a job of any size wrote. It waits for no other rank.

        Raises:
            ValueError: It is damaged, or not of such an optimizer. Nothing has changed.
        """
        try:
            states, errors = checkpoint.read(self._format, state_dict, self.param_groups)
            for group in state_dict["param_groups"]:
                check_options(group, self.defaults)
        except ValueError as error:
            raise ValueError(
                f"{self._format.algorithm} cannot load this state dict: {error}"
            ) from None
        # The base class would give the state its parameter's type and device.
        super().load_state_dict({"state": {}, "param_groups": state_dict["param_groups"]})
        parameters = self._parameters()
        self.state.update({parameters[index]: state for index, state in states.items()})
        self._errors = errors

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "process_set": self.process_set, "_errors": self._errors}

    def _broadcast_state(self, root_rank: int) -> None:
        """Do the work of `broadcast_optimizer_state`."""
        before, errors = self._fingerprint(), self._errors
        self._errors = no_errors()  # They do not travel with the state dict, but one by one.
        try:
            broadcast_plain_state(self, root_rank)
        finally:
            self._errors = errors
        if rank() != root_rank and self._fingerprint() != before:
            self._errors = no_errors()  # They belong to another point of training.
        place = Peers(self.process_set).place
        self._errors = scatter_errors(self._errors, self._compressed_counts(), place, root_rank)

    def _parameters(self) -> list[Tensor]:
        return [each for group in self.__dict__["param_groups"] for each in group["params"]]

    def _compressed_counts(self) -> dict[int, int]:
        return {
            index: each.numel()
            for index, each in enumerate(self._parameters())
            if is_compressing(self.state.get(each, {}))
        }

    def _progress(self) -> list[tuple[int, ...]]:
        """Return all that decides which operations the next step runs."""
        return [
            (each.numel(), group["warmup_steps"], state.get("step", 0), is_compressing(state))
            for group in self.__dict__["param_groups"]
            for each in group["params"]
            for state in [self.state.get(each, {})]
        ]

    def _fingerprint(self) -> list[tuple[int, float]]:
        states = filter(is_compressing, (self.state.get(each, {}) for each in self._parameters()))
        return [(state["step"], sum_of_squares(state["momentum"].cpu())) for state in states]
