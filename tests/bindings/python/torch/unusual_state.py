"""Optimizers and modules whose state is more than a tensor for each parameter."""

import collections

import torch
from torch import nn, optim


class Delegating(optim.Optimizer):
    """All its state is that of an inner optimizer."""

    def __init__(self, parameters):
        self.inner = optim.Adam(parameters, 0.01)
        self.param_groups, self.defaults = self.inner.param_groups, self.inner.defaults
        self.state = collections.defaultdict(dict)

    def step(self):
        self.inner.step()

    def zero_grad(self):
        self.inner.zero_grad()

    def state_dict(self):
        return {"inner": self.inner.state_dict()}

    def load_state_dict(self, state_dict):
        self.inner.load_state_dict(state_dict["inner"])
        self.param_groups = self.inner.param_groups


class Hiding(optim.Optimizer):
    """Its state dict leaves the inner optimizer out, and loading parts their groups."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.inner = optim.SGD(self.param_groups, 0.1, momentum=0.9)
        self.param_groups = self.inner.param_groups

    def step(self):
        self.inner.step()


class Counting(optim.Optimizer):
    """It counts under a key of its state that is no parameter, and in an attribute."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.damping = 1

    @torch.no_grad()
    def step(self, closure=None):
        self.state["steps"] = self.state.get("steps", torch.zeros(1).double()) + 1
        self.damping += 2
        for group in self.param_groups:
            for each in group["params"]:
                each.sub_(group["lr"] * self.state["steps"].item() / self.damping * each.grad)

    def state_dict(self):
        return {**super().state_dict(), "damping": self.damping}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.damping = state_dict["damping"]


class Remembering(optim.Optimizer):
    """Its state has a list of tensors, and what PyTorch's loading would cast or garble."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            state = self.state[each]
            if not state:
                state.update(past=[], bits=torch.tensor(1), rule="mean")
            state["past"] = [*state["past"][-2:], each.grad.clone()]
            state["bits"] <<= 1
            direction = getattr(torch, state["rule"])(torch.stack(state["past"]), 0)
            each.sub_(self.param_groups[0]["lr"] / state["bits"].item() * direction)


OPTIMIZERS = {each.__name__: each for each in (Delegating, Hiding, Counting, Remembering)}


class WithExtraState(nn.Linear):
    def __init__(self, seed):
        super().__init__(2, 2)
        self.notes = {"seed": seed, "scales": [torch.full((2,), seed / 2)]}

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


class WithCopy(nn.Linear):
    def __init__(self, seed):
        super().__init__(2, 2)
        self.scale = float(seed)

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "scale"] = torch.tensor([self.scale]).view(())

    def _load_from_state_dict(self, state_dict, prefix, *arguments):
        self.scale = state_dict.pop(prefix + "scale").item()
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def with_buffer(buffer):
    module = nn.Linear(2, 2)
    module.register_buffer("table", buffer)
    return module


def quantized(seed):
    return torch.quantize_per_tensor(torch.full((3,), float(seed)), 0.5, 0, torch.qint8)


_MODULES = {
    "extra state": WithExtraState,
    "a copy": WithCopy,
    "a sparse buffer": lambda seed: with_buffer(torch.eye(3)[seed % 3].to_sparse()),
    "a quantized buffer": lambda seed: with_buffer(quantized(seed)),
    "a resized buffer": lambda seed: with_buffer(torch.randn(1 + seed)),
    "a buffer that is made later": lambda seed: with_buffer(torch.randn(2) if seed == 0 else None),
}
MODULES = list(_MODULES)


def make_module(kind, seed):
    torch.manual_seed(seed)
    return nn.Sequential(_MODULES[kind](seed))


def contents_of(value):
    """Returns a state dict as plain lists and numbers."""
    if isinstance(value, torch.Tensor):
        return (value.dequantize() if value.is_quantized else value.to_dense()).tolist()
    if isinstance(value, dict):
        return {key: contents_of(each) for key, each in value.items()}
    return list(map(contents_of, value)) if isinstance(value, list) else value
