"""Saving and loading a ShardedOptimizer: its own checkpoints, and the plain state_dict."""

import copy
import itertools
import json
import shutil
import sys
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch
from elastic_job import run_elastic, told
from sample_models import (
    OPTIMIZERS,
    assert_close,
    assert_same_weights,
    combined_loss,
    loss_on,
    own_loss,
    plain,
    sharded,
    train,
    trained_in_one_process,
)
from torch import nn, optim

import horovod.torch as hvd
from horovod.torch.elastic.sharded import choose_holders
from horovod.torch.sharding.pieces import Place, cut, join, sources

ADAMW = OPTIMIZERS["AdamW"]
at_each_stage = pytest.mark.parametrize("stage", [1, 2])


def assert_same_state_dict(actual, expected):
    assert actual.keys() == expected.keys()
    assert actual["param_groups"] == expected["param_groups"]
    assert_close(actual["state"], expected["state"])


@at_each_stage
def test_a_checkpoint_from_4_ranks_resumes_on_3_with_the_same_losses(shared_job, tmp_path, stage):
    def curve(model, optimizer, steps, rank, size):
        """The batch is the same at any size."""
        losses = []
        for step in steps:
            optimizer.zero_grad()
            loss = loss_on(model, step, range(rank, 12, size))
            loss.backward()
            optimizer.step()
            losses.append(loss.detach() if size == 1 else hvd.allreduce(loss.detach()))
        return losses

    expected = curve(*plain(ADAMW), range(10), 0, 1)

    def begin():
        model, optimizer = sharded(stage=stage)
        assert_close(curve(model, optimizer, range(5), hvd.rank(), 4), expected[:5])
        optimizer.save_checkpoint(tmp_path / "optimizer")
        torch.save(model.state_dict(), tmp_path / f"model{hvd.rank()}")

    def resume():
        model, optimizer = sharded(lambda each: optim.AdamW(each, lr=9), stage=3 - stage)
        model.load_state_dict(torch.load(tmp_path / "model0"))
        optimizer.load_checkpoint(str(tmp_path / "optimizer"))
        assert_close(curve(model, optimizer, range(5, 10), hvd.rank(), 3), expected[5:])

    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    shared_job((2, 2), "shm").call(begin)
    shared_job((3,), "shm").call(resume)


def test_pieces_are_divided_anew_between_any_two_sizes():
    counts = [0, 1, 2, 5, 13, 64]

    def piece_of(place):
        shards = [torch.arange(n).tensor_split(place.size)[place.position] for n in counts]
        state = {index: {"values": each, "step": 3} for index, each in enumerate(shards)}
        return {"place": place, "shapes": [[n] for n in counts], "state": state, "masters": {}}

    for old, new in itertools.product(range(1, 8), repeat=2):
        for place in (Place(position, new) for position in range(new)):
            needed = sources(place, old, [[count] for count in counts])
            joined = join([cut(piece_of(Place(each, old)), place) for each in needed])
            assert_close(joined["state"], piece_of(place)["state"])


@at_each_stage
def test_it_converts_to_and_from_the_plain_state_dict(on_every_rank, tmp_path, stage):
    reference, lone = plain(ADAMW)
    train(reference, lone, combined_loss, range(2))
    model, optimizer = sharded(stage=stage)
    model.load_state_dict(reference.state_dict())
    optimizer.load_state_dict(lone.state_dict())
    train(model, optimizer, own_loss, range(2, 5))
    train(reference, lone, combined_loss, range(2, 5))

    with pytest.raises(RuntimeError, match="consolidate_state_dict"):
        optimizer.state_dict()
    optimizer.consolidate_state_dict(to=1)
    optimizer.save_checkpoint(tmp_path)
    assert_same_state_dict(hvd.read_sharded_checkpoint(tmp_path), lone.state_dict())
    if hvd.rank() == 1:
        assert_same_state_dict(optimizer.state_dict(), lone.state_dict())
    train(model, optimizer, own_loss, [5])
    with pytest.raises(RuntimeError, match="only a part"):
        optimizer.state_dict()


@pytest.mark.parametrize("how", ["dict", "before wrapping", "checkpoint", "checkpoint on all"])
def test_what_the_root_has_loaded_is_broadcast(on_every_backend, tmp_path, how):
    earlier, its_optimizer = sharded()
    train(earlier, its_optimizer, own_loss, range(2))
    its_optimizer.save_checkpoint(tmp_path)
    model, optimizer = plain(lambda each: optim.AdamW(each, lr=9))
    model.load_state_dict(earlier.state_dict())
    is_root = hvd.rank() == 1
    if is_root and how == "before wrapping":
        optimizer.load_state_dict(hvd.read_sharded_checkpoint(tmp_path))
    optimizer = hvd.ShardedOptimizer(optimizer, stage=2)
    if is_root and how == "dict":
        optimizer.load_state_dict(hvd.read_sharded_checkpoint(tmp_path))
    if (is_root and how == "checkpoint") or how == "checkpoint on all":
        optimizer.load_checkpoint(tmp_path)
    if how in ("dict", "checkpoint"):
        with pytest.raises(hvd.HorovodInternalError, match=r"call hvd\.broadcast_optimizer"):
            optimizer.save_checkpoint(tmp_path)
    hvd.broadcast_optimizer_state(optimizer, root_rank=1)
    train(model, optimizer, own_loss, range(2, 5))
    assert_same_weights(model, trained_in_one_process(make_optimizer=ADAMW))


def test_master_copies_and_scalar_parameters_survive_both_forms(on_two_ranks, tmp_path):
    def make(values):
        weights = [nn.Parameter(each.detach().clone()) for each in values]
        return weights, hvd.ShardedOptimizer(optim.NAdam(weights, lr=np.float64(1e-3)))

    def run(weights, optimizer):
        train(weights, optimizer, lambda each, step: each[0].sum() + each[1], range(3))
        optimizer.consolidate_state_dict(hvd.size() - 1)
        return hvd.broadcast_object(hvd.rank() and optimizer.state_dict(), 1)

    weights, optimizer = make([torch.ones(3, 1).bfloat16(), torch.ones(()).bfloat16()])
    halfway = run(weights, optimizer)
    assert not torch.equal(halfway["master_weights"][0], weights[0].float())
    optimizer.save_checkpoint(tmp_path)
    from_dict, from_folder = make(weights), make(weights)
    from_dict[1].load_state_dict(halfway)
    from_folder[1].load_checkpoint(tmp_path)
    optim.NAdam(weights).load_state_dict(halfway)
    expected = run(weights, optimizer)
    for resumed in run(*from_dict), run(*from_folder):
        for key in "state", "master_weights":
            torch.testing.assert_close(resumed[key], expected[key], rtol=0, atol=0)


def edit_manifest(folder, **changes):
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps({**manifest, **changes}))


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-9])


def flip_a_bit_in_each_piece(folder):
    for path in folder.glob("shard-*"):
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.write_bytes(data)


def replace_by_a_file(folder):
    shutil.rmtree(folder)
    torch.save({}, folder)


DAMAGES = {
    r"1-of-2.pt has \d+ bytes instead of": lambda at: cut_short(*at.glob("*-1-of-2.pt")),
    "0-of-2.pt is missing": lambda at: Path.unlink(*at.glob("*-0-of-2.pt")),
    "does not have its checksum": flip_a_bit_in_each_piece,
    "manifest.json cannot be read": lambda at: cut_short(at / "manifest.json"),
    "manifest.json is incomplete": lambda at: edit_manifest(at, files=[{"name": "../x"}]),
    "not written by ShardedOptimizer": lambda at: (at / "manifest.json").write_text("[]"),
    "version 2 of the format": lambda at: edit_manifest(at, version=2),
    "state of SGD, but this optimizer is AdamW": lambda at: edit_manifest(at, optimizer="SGD"),
    "use torch.load and load_state_dict": replace_by_a_file,
    "There is no checkpoint at": shutil.rmtree,
}


@pytest.mark.parametrize("words", DAMAGES)
def test_a_damaged_checkpoint_is_refused_and_changes_nothing(on_two_ranks, tmp_path, words):
    folder = tmp_path / "my checkpoint"
    model, optimizer = sharded(stage=2)
    train(model, optimizer, own_loss, range(1))
    optimizer.save_checkpoint(folder)
    train(model, optimizer, own_loss, range(1, 3))
    if hvd.rank() == 0:
        DAMAGES[words](folder)
    hvd.barrier()
    with pytest.raises((ValueError, FileNotFoundError), match=words):
        optimizer.load_checkpoint(folder)
    train(model, optimizer, own_loss, range(3, 5))
    assert_same_weights(model, trained_in_one_process(make_optimizer=ADAMW))


def test_a_foreign_state_is_refused_and_changes_nothing(on_two_ranks, tmp_path):
    def stepped(weights, make=ADAMW):
        weights = [nn.Parameter(torch.ones(shape)) for shape in weights]
        optimizer = make(weights)
        train(weights, optimizer, lambda each, step: sum(map(torch.sum, each)), [0])
        return optimizer

    model, optimizer = sharded()
    train(model, optimizer, own_loss, range(3))
    shapes = [each.shape for each in model.parameters()]
    transposed = [shape[::-1] for shape in shapes]
    for foreign, words in [
        (model.state_dict(), "not an optimizer's state_dict"),
        (None, "NoneType is not"),
        (stepped(shapes[:3]).state_dict(), r"sizes \[3\], but this optimizer has \[4\]"),
        (stepped(transposed).state_dict(), r"has the shape \[3, 3, 2, 3\]"),
        (stepped(shapes, OPTIMIZERS["momentum"]).state_dict(), "not that of AdamW"),
    ]:
        with pytest.raises(ValueError, match=words):
            optimizer.load_state_dict(foreign)
    hvd.ShardedOptimizer(stepped(transposed)).save_checkpoint(tmp_path)
    with pytest.raises(ValueError, match="for another model"):
        optimizer.load_checkpoint(tmp_path)
    train(model, optimizer, own_loss, range(3, 5))
    assert_same_weights(model, trained_in_one_process(make_optimizer=ADAMW))


def test_a_save_replaces_the_earlier_one_only_if_all_ranks_can_write(on_two_ranks, tmp_path):
    model, optimizer = sharded()
    (tmp_path / "notes").write_text("mine")
    for step in range(2):
        train(model, optimizer, own_loss, [step])
        optimizer.save_checkpoint(tmp_path)
    saved = copy.deepcopy(hvd.read_sharded_checkpoint(tmp_path))
    assert saved["state"][0]["step"] == 2
    train(model, optimizer, own_loss, [2])
    with pytest.raises(OSError, match=r"Shard 1 of .* could not be saved. \w+Error"):
        optimizer.save_checkpoint(tmp_path / "notes" / "no" if hvd.rank() else tmp_path)
    optimizer.param_groups[0]["label"] = Path("an object that loading would refuse")
    if torch.__version__ >= "2.1":
        with pytest.raises(OSError, match="could not be saved"):
            optimizer.save_checkpoint(tmp_path)
    hvd.barrier()
    assert_same_state_dict(hvd.read_sharded_checkpoint(tmp_path), saved)
    assert len(list(tmp_path.iterdir())) == 4


def test_a_checkpoint_of_the_first_format_still_opens():
    """Three ranks wrote it after two steps of Adam, with gradients of 1, 2, ... and of 7."""
    weights = [nn.Parameter(torch.zeros(2, 2)), nn.Parameter(torch.zeros(()))]
    lone = optim.Adam(weights, lr=0.5)
    ramp = torch.arange(1, 5).view(2, 2)
    train(weights, lone, lambda each, step: (each[0] * ramp).sum() + 7 * each[1], range(2))
    stored = hvd.read_sharded_checkpoint(Path(__file__).with_name("sharded_checkpoint_1"))
    torch.testing.assert_close(stored["state"], lone.state_dict()["state"])
    torch.testing.assert_close(stored["master_weights"], {1: weights[1].detach()})
    assert stored["param_groups"][0]["lr"] == 0.5


def test_copies_of_a_piece_go_to_other_hosts():
    seats = [("a", 2), ("a", 0), ("a", 1), ("b", 0), ("c", 1), ("c", 0)]
    assert choose_holders(seats, 1, False) == [{3}, {3}, {3}, {5}, {2}, {1}]
    assert choose_holders(seats, 9, False)[4] == {2, 3}
    assert choose_holders(seats, 0, True)[:2] == [{1, 3, 5}, {3, 5}]
    assert choose_holders(seats[:3], 1, False) == [{1}, {2}, {0}]
    assert choose_holders(seats[:1], 1, True) == [set()]


REPLACES_WHAT_IT_HAS_LOADED = """
import os, signal, sys, torch, horovod.torch as hvd
from elastic_job import tell

def step():
    weights.sum().backward()
    optimizer.step()

@hvd.elastic.run
def train(state):
    if hvd.size() == 2:
        step()
        optimizer.save_checkpoint(sys.argv[1])
        optimizer.load_checkpoint(sys.argv[1])
        state.commit()
        step()
        optimizer.save_checkpoint(sys.argv[1])
        if hvd.rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        hvd.barrier()
    tell(optimizer.state[weights]["momentum_buffer"].tolist())

hvd.init()
weights = torch.nn.Parameter(torch.zeros(3))
optimizer = hvd.ShardedOptimizer(torch.optim.SGD([weights], lr=1, momentum=0.5), stage=2)
train(hvd.elastic.TorchState(optimizer=optimizer))
"""


def test_a_commit_outlives_the_checkpoint_that_it_was_loaded_from(tmp_path):
    program = sys.executable, "-c", REPLACES_WHAT_IT_HAS_LOADED, tmp_path / "checkpoint"
    assert told(run_elastic(tmp_path, "localhost:1,127.0.0.1:1", program)) == [[1, 1, 1]]
