"""A save_checkpoint that fails, is interrupted or is killed at any of its file operations."""

import contextlib
import errno
import io
import itertools
import os
import shutil
import signal
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
from launcher_harness import run
from own_job import clean_environment

import horovod.torch as hvd

OPERATIONS = [
    *((Path, name) for name in ("open", "mkdir", "replace")),
    *((os, name) for name in ("stat", "open", "fsync", "close", "listdir", "unlink")),
]


class AlarmError(OSError):
    """Like TimeoutError, it looks like a failure of the file system."""


def raising(error):
    def fail(*_):
        raise error

    return fail


@contextlib.contextmanager
def around_file_operations(hook):
    """Calls `hook` before and after each one."""

    def wrap(operation):
        def wrapper(*arguments, **options):
            hook()
            result = operation(*arguments, **options)
            try:
                hook()
            except BaseException:
                if isinstance(result, io.IOBase):
                    result.close()
                raise
            return result

        return wrapper

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch("os.fsync"))  # It is slow, and no power is cut.
        for owner, name in OPERATIONS:
            patches.enter_context(mock.patch.object(owner, name, wrap(getattr(owner, name))))
        yield


@contextlib.contextmanager
def handling_signal(handler):
    former = signal.signal(signal.SIGUSR1, handler)
    yield
    assert signal.signal(signal.SIGUSR1, former) is handler


def send_signal():
    signal.raise_signal(signal.SIGUSR1)


class Counter:
    """After n steps, each element of its optimizer's state is n."""

    def __init__(self):
        self.weights, self.steps = torch.nn.Parameter(torch.zeros(4)), 0
        self.optimizer = hvd.ShardedOptimizer(torch.optim.SGD([self.weights], 1, momentum=1))

    def step(self):
        self.optimizer.zero_grad()
        self.weights.sum().backward()
        self.optimizer.step()
        self.steps += 1

    def save(self, folder):
        """Returns what the call raises."""
        try:
            self.optimizer.save_checkpoint(folder)
        except BaseException as error:
            return error
        return None


def steps_in(folder):
    (steps,) = set(hvd.read_sharded_checkpoint(folder)["state"][0]["momentum_buffer"].tolist())
    return steps


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "checkpoint"


FAULTS = {
    "a full disk": (raising(OSError(errno.ENOSPC, "full")), None),
    "SystemExit": (raising(SystemExit()), SystemExit),
    "a signal": (send_signal, AlarmError),
}


@pytest.mark.parametrize("culprit", [0, 1])
@pytest.mark.parametrize("fault", FAULTS)
def test_all_ranks_agree_and_the_checkpoint_opens(on_two_ranks, folder, culprit, fault):
    counter, (strike, interruption) = Counter(), FAULTS[fault]
    counter.step()
    assert counter.save(folder) is None
    for moment in itertools.count():
        earlier, calls = steps_in(folder), itertools.count()

        def hook(moment=moment, calls=calls):
            if hvd.rank() == culprit and next(calls) == moment:
                strike()

        counter.step()
        with handling_signal(raising(AlarmError())), around_file_operations(hook):
            error = counter.save(folder)
        has_struck = hvd.broadcast_object(next(calls) > moment, culprit)
        assert hvd.allgather_object(error is None) == [error is None] * 2
        if interruption and has_struck:
            assert type(error) is (interruption if hvd.rank() == culprit else OSError)
            assert steps_in(folder) in (earlier, counter.steps)
        else:
            assert error is None or type(error) is OSError
            assert steps_in(folder) == (earlier if error else counter.steps)
        if not has_struck:
            break
        assert counter.save(folder) is None
        assert len(os.listdir(folder)) == 3
    assert moment > 10


def test_a_signal_while_a_rank_waits_for_another_fails_the_save_on_both(on_two_ranks, folder):
    counter, pids = Counter(), hvd.allgather_object(os.getpid())
    counter.step()
    assert counter.save(folder) is None
    counter.step()
    was_handled = folder.with_name("handled")

    def give_up(*_):
        was_handled.touch()
        raise KeyboardInterrupt

    def signal_the_other_rank(*_, fsync=os.fsync):
        if any(folder.glob(".manifest*")) and not was_handled.exists():
            os.kill(pids[1], signal.SIGUSR1)
            while not was_handled.exists():
                threading.Event().wait(0.01)

    with handling_signal(give_up), mock.patch("os.fsync", signal_the_other_rank):
        error = counter.save(folder)
    assert type(error) is (OSError, KeyboardInterrupt)[hvd.rank()]
    assert steps_in(folder) == 1


def test_a_save_from_a_signal_handler_cannot_spoil_the_one_under_way(on_two_ranks, folder):
    counter = Counter()
    counter.step()
    assert counter.save(folder) is None
    with handling_signal(lambda *_: counter.optimizer.save_checkpoint(folder)), mock.patch.object(
        Path, "replace", side_effect=lambda _: send_signal()
    ):
        assert "during another save" in str(counter.save(folder))
    assert steps_in(folder) == 1


@pytest.mark.parametrize("victim", [0, 1])
def test_what_a_kill_would_leave_opens_and_is_reclaimed_first(on_two_ranks, folder, victim):
    """A kill leaves the folder as it is at that moment, so a copy is taken at each."""
    counter, copies, is_copying = Counter(), [], threading.Lock()

    def hook():
        if hvd.rank() == victim and is_copying.acquire(blocking=False):
            while True:  # Until the other rank has left the folder alone for a whole copy.
                with contextlib.suppress(FileNotFoundError):
                    first, second = (
                        {each.name: each.read_bytes() for each in folder.iterdir()} for _ in "12"
                    )
                    if first == second:
                        break
            if first not in copies:
                copies.append(first)
            is_copying.release()

    counter.step()
    assert counter.save(folder) is None
    counter.step()
    with around_file_operations(hook):
        assert counter.save(folder) is None

    def write_on_a_tight_disk(path, *arguments, real=Path.open, **options):
        if path.suffix == ".pt" and "wb" in arguments:  # It has room for two checkpoints.
            own = path.name.split("-")[1]
            assert len([each for each in folder.glob("shard-*") if own not in each.name]) == 2
        return real(path, *arguments, **options)

    for files in hvd.broadcast_object(copies, victim):
        hvd.barrier()
        if hvd.rank() == 0:
            shutil.rmtree(folder)
            folder.mkdir()
            for name, data in files.items():
                (folder / name).write_bytes(data)
        hvd.barrier()
        assert steps_in(folder) in (1, 2)
        with mock.patch.object(Path, "open", write_on_a_tight_disk):
            assert counter.save(folder) is None
        assert len(os.listdir(folder)) == 3


def test_hosts_with_a_folder_each_keep_only_the_last_pieces(on_two_ranks, tmp_path):
    counter, own = Counter(), tmp_path / str(hvd.rank())
    for _ in range(3):
        counter.step()
        assert counter.save(own) is None
    assert len(list(own.glob("shard-*"))) == 1
    shutil.copytree(own, tmp_path / "joined", dirs_exist_ok=True)
    hvd.barrier()
    assert steps_in(tmp_path / "joined") == 3


KILLED_AFTER_PUBLISHING = """
import os, pathlib, signal, sys, torch, horovod.torch as hvd

def replace_and_die(*paths):
    os.replace(*paths)
    os.kill(os.getpid(), signal.SIGKILL)

hvd.init()
signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The survivor is to finish its part.
weights = torch.nn.Parameter(torch.zeros(4))
optimizer = hvd.ShardedOptimizer(torch.optim.SGD([weights], 1, momentum=1))
weights.sum().backward()
optimizer.step()
pathlib.Path.replace = replace_and_die
try:
    optimizer.save_checkpoint(sys.argv[1])
except hvd.HorovodInternalError:
    print("the survivor has raised")
"""


def test_the_survivor_of_a_kill_leaves_its_published_piece(folder):
    program = sys.executable, "-c", KILLED_AFTER_PUBLISHING, folder
    assert b"the survivor has raised" in run("-np", "2", *program, env=clean_environment()).stdout
    assert steps_in(folder) == 1
