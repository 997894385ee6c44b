"""`horovodrun --resume-dir`: loads an elastic state, and decides which commits are written."""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import secrets
import tempfile
import time
from pathlib import Path
from typing import Any, Callable, Iterator, NamedTuple, Protocol, Sequence, TypeVar

from horovod.common.commit_writer import CommitWriter, Part, say
from horovod.common.durable import File, Writer, find_wrong_checksum, flush_folder
from horovod.common.exceptions import PermanentHorovodInternalError, RemovedFromJob
from horovod.common.layout import rank, size
from horovod.common.objects import allgather_object, broadcast_object
from horovod.common.pickling import Pickler
from horovod.common.stored_commits import (
    DamageError,
    StoredCommit,
    delete_old_commits,
    is_locked_for_us,
    list_commits,
)

_NAME = "resume"
_RESULT_FILE = "result.pickle"
_DEFAULT_INTERVAL_SECONDS = 180

_Result = TypeVar("_Result")
_next_call = 0


class Export(NamedTuple):
    """This rank's files of a snapshot, by name. Another thread calls the writers later."""

    writers: dict[str, Writer]
    is_sharded: bool = False  # Otherwise only rank 0 has files.


class Storable(Protocol):
    """What this module needs of an elastic state."""

    def _is_storable(self) -> bool: ...
    def _export(self, is_root: bool) -> Export: ...
    def _import(self, is_root: bool, folder: Path, files: Sequence[File]) -> None: ...


class _Position(NamedTuple):
    """The parts of the last commit's name, which are equal on all ranks."""

    call: int  # A script may call several functions with `hvd.elastic.run`, or one repeatedly.
    number: int
    token: str


class Resumer:
    """Serves one call of a function with `hvd.elastic.run`."""

    def __init__(self, state: Storable) -> None:
        self._state = state
        self._root = Path(os.environ["HOROVOD_RESUME_DIR"])
        self._interval = int(os.environ.get("HOROVOD_RESUME_INTERVAL", _DEFAULT_INTERVAL_SECONDS))
        # The first commit is written at once, so that whatever prevents writing shows early.
        self._due = 0.0
        self._position: _Position | None = None  # Set once the ranks have synchronized.
        self._agreed: _Position
        self._is_starting = True
        self._stored_result: bytes | None = None
        self._writer = CommitWriter(self._root)
        self.committing = self._writer.committing

    @staticmethod
    def is_wanted() -> bool:
        """Return whether the job was started with --resume-dir."""
        return "HOROVOD_RESUME_DIR" in os.environ

    @property
    def has_finished(self) -> bool:
        """Whether an earlier job has finished this call, so that it must not run again."""
        return self._stored_result is not None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Return the context of the whole call. However it ends, the last commit is written."""
        with self._writer.running():
            try:
                yield
            except RemovedFromJob:
                self._writer.last = None  # The others carry on.
                raise

    def before_sync(self) -> None:
        """Agree on where commits go, and at the start of the call load the newest."""
        _on_every_rank(f"--resume-dir cannot use {self._root}", self._check_owner)
        call, position = broadcast_object((_next_call, self._position), name=_NAME)
        self._is_starting = position is None
        call, number = position[:2] if position else (call, self._resume(call))
        self._agreed = _Position(call, number, broadcast_object(secrets.token_hex(4), name=_NAME))

    def after_sync(self) -> None:
        """After a reset, take the snapshot as the last commit, now in the new ranks' parts."""
        global _next_call  # noqa: PLW0603
        self._position = self._agreed
        _next_call = self._position.call + 1
        self._note_snapshot()
        if self._is_starting:
            self._writer.last = None  # It is on the disk already, or is the script's initial state.

    def votes(self) -> tuple[bool, bool, bool]:
        """Return the flags that each commit combines over the ranks, for `after_save`."""
        is_due = rank() == 0 and time.monotonic() >= self._due
        return is_due, self._writer.is_busy, self._writer.has_lost_folder

    def after_save(self, is_due: bool, is_busy: bool, has_lost_folder: bool) -> None:
        """Take the new snapshot as the last commit, and start writing it if that is due."""
        if has_lost_folder:
            raise PermanentHorovodInternalError(f"Another job has taken over {self._root}")
        # A reset callback may commit before the first sync.
        if self._position is None or not self._state._is_storable():
            return
        self._note_snapshot()
        if is_due and not is_busy:
            self._due = time.monotonic() + self._interval
            if self._writer.last is not None:
                self._writer.last.is_agreed = True
            self._writer.start_write()

    def after_last_save(self, result: object) -> None:
        """Take the new snapshot as the state with which the function has returned `result`."""
        pickled = _pickle_result(result, self._state) if rank() == 0 else None
        self._note_snapshot(pickled)

    def load_result(self) -> Any:
        """Return what the function returned on rank 0 of the earlier job."""
        assert self._stored_result is not None
        state = self._state

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, name: str) -> Any:
                return getattr(state, name) if name else state

        return Unpickler(io.BytesIO(self._stored_result)).load()

    def _note_snapshot(self, result: bytes | None = None) -> None:
        assert self._position is not None
        self._position = self._position._replace(number=self._position.number + 1)
        call, number, token = self._position
        writers, is_sharded = self._state._export(rank() == 0)
        parts = size() if is_sharded else 1
        commit = StoredCommit.new(self._folder_of(call), number, token, parts)
        if result is not None:
            writers[_RESULT_FILE] = lambda stream: stream.write(result)
        if self._state._is_storable() or result is not None:
            part = Part(commit, rank(), writers, is_last=result is not None)
            self._writer.last = part if rank() < parts else None

    def _folder_of(self, call: int) -> Path:
        return self._root / f"run-{call}"

    def _check_owner(self) -> None:
        if not is_locked_for_us(self._root):
            raise OSError(
                "it is not the folder that horovodrun has locked. Every host must share it"
            )

    def _resume(self, call: int) -> int:
        """Load the newest good commit, if there is one. Return the highest number in use."""
        folder = self._folder_of(call)
        cannot = f"Cannot resume from {folder}"
        afresh = f"To start afresh, remove {self._root} or choose another folder"
        found = _on_rank_0(cannot, lambda: _scan(folder))
        faults = {each: "was not written to its end" for each, is_whole in found if not is_whole}
        damaged, chosen = {}, None
        for commit in (each for each, is_whole in found if is_whole):
            files, damage = _verify(commit)
            if damage is None:
                chosen = commit
                break
            damaged[commit] = faults[commit] = f"is damaged: {damage}"
        if chosen is not None:
            _on_every_rank(
                f"Cannot resume from {chosen.folder}. {afresh}. The cause",
                lambda: self._state._import(rank() == 0, chosen.folder, files),
            )
            read_result = (chosen.folder / _RESULT_FILE).read_bytes
            self._stored_result = _on_rank_0(
                cannot, lambda: read_result() if chosen.is_last() else None
            )
        elif damaged:
            findings = "; ".join(f"{each.folder.name} {fault}" for each, fault in damaged.items())
            raise PermanentHorovodInternalError(
                f"{cannot}, where every commit is damaged: {findings}. {afresh}"
            )

        def conclude() -> None:
            for commit, fault in faults.items():
                if chosen is None or commit.number >= chosen.number:
                    say(f"WARNING: {commit.folder} {fault}")
                    # A commit that lacks a manifest may be all that a faulty copy has left.
                    if chosen is None or commit in damaged:
                        commit.set_aside()
            self._announce(call, chosen)

        _on_rank_0(cannot, conclude)
        return found[0][0].number if found else 0

    def _announce(self, call: int, chosen: StoredCommit | None) -> None:
        if chosen is not None and self.has_finished:
            say(
                f"Loaded {chosen.folder}, with which the function had returned, so it is not "
                f"called again. To train on, remove {chosen.last_mark}"
            )
        elif chosen is not None:
            written = time.localtime(chosen.folder.stat().st_mtime)
            say(f"Resuming from {chosen.folder}, written at {time.strftime('%F %T', written)}")
        elif call == 0:
            say(f"Starting from the beginning, since {self._root} has no commit")
        elif self._folder_of(call - 1).exists():
            # The call before this one is over, so only its last commit is of any use.
            delete_old_commits(self._folder_of(call - 1))


def _pickle_result(result: object, state: object) -> bytes:
    """Pickle a result. Where that holds the state's own objects, refer to them by name."""
    values = {"": state, **vars(state)}
    names = {id(each): name for name, each in values.items() if hasattr(each, "__dict__")}
    stream = io.BytesIO()

    class ResultPickler(Pickler):
        def persistent_id(self, value: object) -> str | None:
            return names.get(id(value))

    try:
        ResultPickler(stream).dump(result)
    except Exception as error:
        say(f"WARNING: Cannot pickle the function's result, so a restart will get None: {error}")
        return pickle.dumps(None)
    return stream.getvalue()


def _scan(folder: Path) -> list[tuple[StoredCommit, bool]]:
    """Return the commits, the newest first, and whether each is complete."""
    folder.mkdir(exist_ok=True)
    flush_folder(folder.parent)
    # Some file systems show another owner than the user who writes.
    with tempfile.TemporaryFile(dir=folder) as probe:
        trusted = 0, os.fstat(probe.fileno()).st_uid
    for path in folder.glob("commit-*/*"):
        if path.lstat().st_uid not in trusted:
            raise PermissionError(
                f"{path} belongs to another user, and loading a commit can run any code. If you "
                "trust it, resume from a copy of your own"
            )
    return [(each, each.is_complete()) for each in list_commits(folder)]


def _verify(commit: StoredCommit) -> tuple[list[File], str | None]:
    """Return the files of a commit, and its damage or None. The ranks share the reading."""

    def list_files() -> tuple[list[File], str | None]:
        try:
            return commit.list_files(), None
        except DamageError as damage:
            return [], str(damage)

    def read_share() -> list[str | None]:
        return [find_wrong_checksum(commit.folder, each) for each in files[rank() :: size()]]

    cannot = f"Cannot resume from {commit.folder}"
    files, damage = _on_rank_0(cannot, list_files)
    findings = (each for share in _on_every_rank(cannot, read_share) for each in share)
    return files, damage or next(filter(None, findings), None)


def _on_rank_0(failure: str, action: Callable[[], _Result]) -> _Result:
    result: Any = _on_every_rank(failure, lambda: action() if rank() == 0 else None)[0]
    return result  # type: ignore[no-any-return]


def _on_every_rank(failure: str, action: Callable[[], _Result]) -> list[_Result]:
    """Return every rank's result of a local action. If it fails on one, raise on all."""
    result, error = None, None
    try:
        result = action()
    except Exception as own:
        error = own
    outcomes = allgather_object((result, error and (str(error) or repr(error))), _NAME)
    for other, (_, cause) in enumerate(outcomes):
        if cause is not None:
            where = f" on rank {other}" if other else ""
            raise PermanentHorovodInternalError(f"{failure}{where}: {cause}") from error
    return [each for each, _ in outcomes]
