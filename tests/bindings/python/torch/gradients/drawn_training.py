"""Runs a program of drawn_programs.py, in one process of plain PyTorch or on a rank of a job."""

import contextlib
import gc
import io
import math
import types
import warnings

import pytest
import torch
from drawn_programs import CLIPPINGS, LAYERS, LOCAL
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import horovod.torch as hvd

WIDTH, WIDE = 4, 8200  # A matrix of these sizes has just over 256 KiB.
CLIP = 0.01
ERRORS = {
    "one rank drops a step": (hvd.HorovodInternalError, "out of step"),
    "one rank drops a pass": (hvd.HorovodInternalError, "out of step"),
    "early clipping": (hvd.HorovodInternalError, r"synchronize\(\)"),
    "too many passes": (AssertionError, "more than backward_passes_per_step"),
}
OPTIONS = {
    "sum": {"op": hvd.Sum},
    "predivide": {"gradient_predivide_factor": 4.0},
    "groups": {"groups": 2},
    "adasum": {"op": hvd.Adasum},
    "stage 1": {"stage": 1},
    "stage 2": {"stage": 2, "bucket_bytes": 200},
}
_DIRECTION = torch.arange(WIDTH * WIDE, dtype=torch.float64).cos()


class Network(nn.Module):
    def __init__(self, program, is_plain):
        super().__init__()
        self.checkpointing = "" if is_plain else program.checkpointing
        self.embedding = nn.Embedding(6, WIDTH, sparse=program.is_sparse and not is_plain)
        for name in "base", "shared", "left", "right", "late":
            self.add_module(name, nn.Linear(WIDTH, WIDTH))
        inner = WIDE if program.is_wide else 1
        self.wide = nn.Sequential(nn.Linear(WIDTH, inner, False), nn.Linear(inner, WIDTH, False))
        if program.is_tied:
            self.right.weight = self.left.weight

    def forward(self, hidden, tokens, layers):
        for name in layers:
            if name == "embedding":
                hidden = hidden + self.embedding(tokens)
            elif name == "shared":
                hidden = self.run_shared(self.run_shared(hidden).tanh())
            else:
                hidden = hidden + getattr(self, name)(hidden).tanh()
        return hidden

    def run_shared(self, hidden):
        if not self.checkpointing:
            return self.shared(hidden)
        return checkpoint(self.shared, hidden, use_reentrant=self.checkpointing == "reentrant")


def fingerprint(tensor):
    """Two numbers that stand for a tensor."""
    if tensor is None:
        return [0.0, 0.0]
    flat = (tensor.to_dense() if tensor.is_sparse else tensor).detach().double().flatten()
    return [flat.dot(_DIRECTION[: len(flat)]).item(), flat.norm().item()]


class Training:
    """One process, which runs the passes of all ranks. `trace` says what each step has left."""

    is_plain = True

    def __init__(self, program, ranks):
        self.program, self.ranks = program, ranks
        self.trace, self.has_failed = {}, False
        self.build(seed=ranks[0] if program.broadcasts else 0)

    def build(self, seed):
        program = self.program
        torch.manual_seed(seed)
        count = 1 if program.networks == "one" else 2
        dtype = torch.float32 if program.wrapper == "one bit" else torch.float64
        self.networks = [Network(program, self.is_plain).to(dtype) for _ in range(count)]
        self.parameters = [each for network in self.networks for each in network.parameters()]
        self.optimizers, self.schedulers = [], []
        for network in self.networks:
            named = [each for each in network.named_parameters() if "late" not in each[0]]
            inner = self.make_optimizer([parameter for _, parameter in named])
            if program.scheduler == "before":
                self.schedulers.append(optim.lr_scheduler.StepLR(inner, 2, 0.5))
            self.optimizers.append(self.wrap(inner, named if program.has_names else None))
            if program.scheduler == "after":
                self.schedulers.append(optim.lr_scheduler.StepLR(self.optimizers[-1], 2, 0.5))
        self.scaler = self.make_scaler()

    def make_scaler(self):
        if not self.program.has_scaler:
            return None
        return torch.amp.GradScaler("cpu", init_scale=64.0, growth_interval=2)

    def make_optimizer(self, parameters):
        if self.program.algorithm == "adam":  # A tiny `eps` would magnify rounding errors.
            return optim.Adam(parameters, 0.01, eps=1e-3, weight_decay=0.1)
        decay = 0 if self.program.is_sparse else 0.1
        return optim.SGD(parameters, 0.02, momentum=0.9, weight_decay=decay)

    def stateful(self):
        scalers = [self.scaler] if self.scaler else []
        return [*self.networks, *self.optimizers, *self.schedulers, *scalers]

    def weights(self):
        return [fingerprint(each) for each in self.parameters]

    def train(self, state):
        while state.index < len(self.program.steps):
            self.index, self.step = state.index, self.program.steps[state.index]
            self.prepare_step()
            if self.program.mistake:
                self.trace[self.index, "weights before"] = self.weights()
            self.take_step()
            self.record()
            state.index += 1
            # Without a last commit, a rank could end before it hears of another's failure.
            is_last = state.index == len(self.program.steps)
            if self.step.commits or (is_last and self.program.is_elastic):
                state.commit()

    def prepare_step(self):
        step = self.step
        self.add_late_layer()
        if step.saves:
            self.checkpoint = self.save()
        if step.is_fresh:
            self.build(seed=100 + self.ranks[0])
            self.add_late_layer()
        if step.resumes:
            self.resume()
        for network in self.networks:
            for name in reversed(LAYERS):  # So "left" decides about a tied weight.
                is_frozen = name in step.frozen or (name == "late" and not step.has_late_layer)
                getattr(network, name).requires_grad_(not is_frozen)

    def add_late_layer(self):
        for network, optimizer in zip(self.networks, self.optimizers):
            if self.step.has_late_layer and len(optimizer.param_groups) == 1:
                optimizer.add_param_group({"params": network.late.parameters(), "lr": 0.03})

    def take_step(self):
        step, scaler = self.step, self.scaler
        optimizers = [self.optimizers[at] for at in step.stepped]
        self.fail_at("start")
        self.zero(step.zero_before)
        if step.has_closure:
            optimizers.pop(0).step(self.compute_gradients)
        else:
            self.compute_gradients()
        self.fail_at("before step")
        if not self.drops_step():
            for optimizer in optimizers:
                skips = step.skips_synchronize and not self.is_plain
                with optimizer.skip_synchronize() if skips else contextlib.nullcontext():
                    scaler.step(optimizer) if scaler else optimizer.step()
            if scaler:
                scaler.update()
            for at in step.stepped if self.schedulers else ():
                self.schedulers[at].step()
            self.record_gradients()
        self.fail_at("after step")
        self.zero(step.zero_after)

    def drops_step(self):
        return {*self.ranks} <= {*self.step.droppers}

    def compute_gradients(self):
        step, scaler = self.step, self.scaler
        if scaler:
            scaler.scale(torch.ones(()))  # It must have scaled something, even on an idle rank.
        if {*self.ranks} <= {*step.discarders}:
            for rank in self.ranks:
                self.run_pass(rank, 9, ["base", "left"])
            self.zero(step.zero_before)
        self.kept = {}
        for rank in self.ranks:
            for number, layers in enumerate(step.passes[rank]):
                self.run_pass(rank, number, layers)
                self.kept = {each: each.grad for each in self.parameters}
                if rank == step.logger:
                    [fingerprint(each.grad) for each in self.parameters]
                self.fail_at("after a pass")
        self.fail_at("in backward", "after a pass")  # On a rank that has had no pass.
        self.meet_other_ranks()
        if step.clipping and not (scaler and step.droppers):
            for at in step.stepped:
                if scaler:
                    scaler.unscale_(self.optimizers[at])
                self.clip(at)

    def run_pass(self, rank, number, layers):
        source = 0 if self.program.has_equal_batches else rank
        generator = torch.Generator().manual_seed(1000 * self.index + 10 * number + source)
        inputs = torch.randn(3, WIDTH, generator=generator).to(self.networks[0].base.bias.dtype)
        tokens = torch.randint(6, (3,), generator=generator)
        inputs.requires_grad_().register_hook(lambda _: self.fail_at("in backward"))
        hidden = inputs
        for at in self.step.reached:
            hidden = self.networks[at](hidden, tokens, layers)
        loss = (hidden - 1).square().mean()
        if self.is_plain or self.program.option == "sum":
            loss = loss / self.program.size
        if rank == self.step.overflower:
            loss = loss * math.inf
        (self.scaler.scale(loss) if self.scaler else loss).backward()

    def zero(self, way):
        for at in self.step.stepped if way else ():
            if way.startswith(("optimizer", "module")):
                owners = self.optimizers if way.startswith("optimizer") else self.networks
                owners[at].zero_grad(set_to_none=not way.endswith("in place"))
                continue
            for parameter in self.networks[at].parameters():
                if way == "by hand":
                    parameter.grad = None
                elif parameter.grad is not None:  # `.data` of a sparse tensor is a shallow copy.
                    (parameter.grad if parameter.grad.is_sparse else parameter.grad.data).zero_()

    def clip(self, at):
        way, network = self.step.clipping, self.networks[at]
        parameters = [each for each in network.parameters() if each.grad is not None]
        if self.program.is_sparse and way in CLIPPINGS:
            parameters = [each for each in parameters if each is not network.embedding.weight]
        if way.endswith("norm") and parameters:
            nn.utils.clip_grad_norm_(parameters, CLIP)
        elif way.endswith("value") and parameters:
            nn.utils.clip_grad_value_(parameters, CLIP)
        elif way == "data":
            for each in parameters:
                each.grad.data.clamp_(-CLIP, CLIP)
        else:
            for each in parameters:
                kept = self.kept.get(each)
                (each.grad if kept is None else kept).clamp_(-CLIP, CLIP)

    def fail_at(self, *points):
        point, ranks = self.step.failure or ("", ())
        if point in points and {*ranks} & {*self.ranks} and not self.has_failed:
            self.has_failed = True
            raise hvd.HorovodInternalError("A drawn failure")

    def record_gradients(self):
        networks = [self.networks[at] for at in self.step.stepped]
        gradients = [each.grad for network in networks for each in network.parameters()]
        self.trace[self.index, "absent gradients"] = [each is None for each in gradients]
        if self.step.overflower < 0:
            self.trace[self.index, "gradients"] = list(map(fingerprint, gradients))

    def record(self):
        groups = [group for each in self.optimizers for group in each.param_groups]
        self.trace[self.index, "weights"] = self.weights()
        self.trace[self.index, "rates"] = [group["lr"] for group in groups]
        self.trace[self.index, "scale"] = [self.scaler.get_scale() if self.scaler else 1]

    def save(self):
        file = io.BytesIO()
        torch.save([each.state_dict() for each in self.stateful()], file)
        return file.getvalue()

    def load(self, saved):
        for each, state in zip(self.stateful(), torch.load(io.BytesIO(saved), weights_only=False)):
            each.load_state_dict(state)

    # ---- What a rank does otherwise ----

    def wrap(self, optimizer, named_parameters):
        return optimizer

    def meet_other_ranks(self):
        pass

    def resume(self):
        self.load(self.checkpoint)

    def run(self):
        """Recovers as hvd.elastic.run must: to the last commit, and with no gradients."""

        def commit():
            state.saved = state.index, self.save(), len(self.optimizers[0].param_groups)

        state = types.SimpleNamespace(index=0, commit=commit)
        commit()
        try:
            self.train(state)
        except hvd.HorovodInternalError:
            state.index, saved, group_count = state.saved
            for network, optimizer in zip(self.networks, self.optimizers):
                network.zero_grad(set_to_none=True)
                del optimizer.param_groups[group_count:]
            self.scaler = self.make_scaler()  # Loading would not undo a call of unscale_().
            self.load(saved)
            self.train(state)


class RankTraining(Training):
    is_plain = False

    def make_optimizer(self, parameters):
        if self.program.wrapper == "one bit":
            return hvd.OneBitAdam(parameters, 0.01, eps=1e-3, weight_decay=0.1, warmup_steps=99)
        return super().make_optimizer(parameters)

    def wrap(self, optimizer, named_parameters):
        wrapper, passes = self.program.wrapper, self.program.passes_per_step
        if wrapper == "one bit":
            return optimizer
        wrap = hvd.ShardedOptimizer if wrapper.startswith("stage") else hvd.DistributedOptimizer
        options = {**OPTIONS.get(wrapper, {}), **OPTIONS.get(self.program.option, {})}
        return wrap(optimizer, named_parameters, backward_passes_per_step=passes, **options)

    def meet_other_ranks(self):
        if self.step.reduces_loss:
            hvd.allreduce(torch.ones(()), name="loss")
        for at in self.step.reached if self.step.synchronizes else ():
            self.optimizers[at].synchronize()

    def clip(self, at):
        if self.step.clipping == "optimizer norm":
            self.optimizers[at].clip_grad_norm_(CLIP)
        elif self.step.clipping == "optimizer value":
            self.optimizers[at].clip_grad_value_(CLIP)
        else:
            super().clip(at)

    def save(self):
        """Rank 0 saves. The broadcast stands in for a shared file system."""
        for optimizer in self.optimizers:
            if hasattr(optimizer, "consolidate_state_dict"):
                optimizer.consolidate_state_dict()
        return hvd.broadcast_object(super().save() if hvd.rank() == 0 else None)

    def resume(self):
        if self.step.resumes == "all" or hvd.rank() == 0:
            self.load(self.checkpoint)
        if self.step.resumes == "root":
            self.broadcast()

    def broadcast(self):
        for network, optimizer in zip(self.networks, self.optimizers):
            hvd.broadcast_parameters(network.state_dict(), root_rank=0)
            hvd.broadcast_optimizer_state(optimizer, root_rank=0, model=network)
        for each in self.stateful()[2 * len(self.networks) :]:
            each.load_state_dict(hvd.broadcast_object(each.state_dict()))

    def run(self):
        if self.program.is_elastic:
            state = hvd.elastic.TorchState(objects=self.stateful(), index=0)
            hvd.elastic.run(self.train)(state)
            return
        if self.program.broadcasts:
            for network in self.networks:
                network.late.requires_grad_(False)
            self.broadcast()
        self.train(types.SimpleNamespace(index=0))


def prepare_rank():
    """Wrapping may collect garbage, which is slow if it walks all that an optimizer imports."""
    optim.SGD([torch.zeros(1)], 1).step()
    gc.collect()
    gc.freeze()


@contextlib.contextmanager
def settings():
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        patch.setenv("HOROVOD_REPLICA_CHECK", "error")
        warnings.simplefilter("ignore")  # Such as that a scheduler has stepped first.
        yield


def trace_in_one_process(program):
    with settings():
        training = Training(program, list(range(program.size)))
        training.run()
    return training.trace


def comparable(program):
    """Returns the kinds of entries in which a rank's trace must be that of one process."""
    kinds, wrapper = {"rates", "scale"}, program.wrapper
    is_nonlinear = wrapper == "adasum" or any(step.clipping for step in program.steps)
    if wrapper not in LOCAL or program.has_equal_batches or not is_nonlinear:
        kinds |= {"weights", "weights before"}
    if wrapper not in (*LOCAL, "stage 2"):
        kinds.add("gradients")
        # broadcast_optimizer_state leaves zeros in place of None.
        if not (program.broadcasts or any(step.resumes == "root" for step in program.steps)):
            kinds.add("absent gradients")
    return kinds


def check_on_rank(program, expected):
    kinds, end = comparable(program), len(program.steps)
    tolerance = 1e-4 if program.wrapper == "one bit" else 1e-9  # It computes in float32.

    def differences(actual, wanted):
        pair = (torch.tensor(each, dtype=torch.float64) for each in (actual, wanted))
        are_close = torch.isclose(*pair, rtol=tolerance, atol=tolerance)
        return set((~are_close).nonzero()[:, 0].tolist())

    with settings():
        training = RankTraining(program, [hvd.rank()])
        if program.mistake:
            end -= 2
            error, text = ERRORS[program.mistake]
            with pytest.raises(error, match=text) as caught:
                training.run()
            assert training.index >= end, f"Raised before the mistake: {caught.value}"
        else:
            training.run()

    for (index, kind), wanted in expected.items():
        if index < end and kind in kinds:
            actual = training.trace[index, kind]
            wrong = [(at, actual[at], wanted[at]) for at in differences(actual, wanted)]
            assert not wrong, f"The {kind} of step {index} differ (place, found, wanted): {wrong}"
    weights = training.weights()
    if not program.mistake:
        assert hvd.allgather_object(weights) == [weights] * hvd.size(), "The replicas differ"
    elif "weights" in kinds:
        # The ranks that do not drop a step may have taken it, and may have resumed since.
        allowed = [(end, "weights before")]
        if program.mistake == "one rank drops a step":
            allowed += [(end, "weights"), (end + 1, "weights before")]
        wrong = set.intersection(*(differences(weights, expected[key]) for key in allowed))
        assert not wrong, "A wrong step was taken before the error"
