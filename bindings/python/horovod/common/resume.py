"""`horovodrun --resume-dir`: loads an elastic state from disk, and keeps its last commit there.

A snapshot never changes, so a thread can write it while training goes on. No write communicates,
so it works when the job is already falling apart.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import queue
import secrets
import signal
import tempfile
import threading
import time
from pathlib import Path
from types import FrameType
from typing import Any, Callable, Iterator, NamedTuple, Protocol, Sequence, TypeVar

from horovod import _native
from horovod.common.durable import File, Writer, find_wrong_checksum, flush_folder
from horovod.common.exceptions import (
    HorovodInternalError,
    PermanentHorovodInternalError,
    RemovedFromJob,
)
from horovod.common.layout import rank, size
from horovod.common.objects import allgather_object, broadcast_object
from horovod.common.stored_commits import DamageError, StoredCommit, list_commits, make_room_for

_NAME = "resume"
_DEFAULT_INTERVAL_SECONDS = 180
# After SIGTERM, a commit that is under way gets this long before the one before it is written.
_COMMIT_SECONDS = 2
_POLL_SECONDS = 0.005

_Result = TypeVar("_Result")
_next_run = 0


class Export(NamedTuple):
    """This rank's files of a snapshot, by name. Another thread calls the writers later."""

    writers: dict[str, Writer]
    is_sharded: bool = False  # Otherwise only rank 0 has files.


class Storable(Protocol):
    """What this module needs of an elastic state."""

    def _export(self, is_root: bool) -> Export: ...
    def _import(self, is_root: bool, folder: Path, files: Sequence[File]) -> None: ...


class _Position(NamedTuple):
    """Where the next commit goes. All ranks have the same."""

    run: int  # A script may call several functions with `hvd.elastic.run`, or one repeatedly.
    number: int
    token: str


@dataclasses.dataclass
class _Write:
    """This rank's part of one commit."""

    commit: StoredCommit
    part: int
    writers: dict[str, Writer]
    is_final: bool = True  # The job is ending, so the ranks have not agreed on this write.
    has_ended: bool = False
    has_failed: bool = False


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
        self._last: _Write | None = None
        self._last_queued: _Write | None = None
        self._queue: queue.SimpleQueue[_Write | None] = queue.SimpleQueue()
        self._has_lost_folder = self._is_committing = self._is_sharded = False
        self._deferred_signal: Callable[[], None] | None = None
        self._process = os.getpid()
        self._former_handler: Any = None

    @staticmethod
    def is_wanted() -> bool:
        """Return whether the job was started with --resume-dir."""
        return "HOROVOD_RESUME_DIR" in os.environ

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Return the context of the whole call. However it ends, the last commit is written."""
        threading.Thread(target=self._write_in_background, name="hvd-resume", daemon=True).start()
        handler = self._on_sigterm
        if threading.current_thread() is threading.main_thread():
            self._former_handler = signal.signal(signal.SIGTERM, handler) or signal.SIG_DFL
        try:
            yield
        except RemovedFromJob:
            self._last = None  # The others carry on.
            raise
        finally:
            try:
                self._write_last_commit()
            finally:
                self._queue.put(None)
                if signal.getsignal(signal.SIGTERM) is handler:
                    signal.signal(signal.SIGTERM, self._former_handler)

    def before_sync(self) -> None:
        """Agree on where commits go, and at the start of the job load the newest."""
        self._on_every_rank(f"--resume-dir cannot use {self._root}", self._check_owner)
        run, position = broadcast_object((_next_run, self._position), name=_NAME)
        self._is_starting = position is None
        run, number = position[:2] if position else (run, self._resume(self._folder_of(run)))
        self._agreed = _Position(run, number, broadcast_object(secrets.token_hex(4), name=_NAME))

    def after_sync(self) -> None:
        """After a reset, take the snapshot as the last commit, now in the new ranks' parts."""
        global _next_run  # noqa: PLW0603
        self._position = self._agreed
        _next_run = self._position.run + 1
        self._note_snapshot()
        if self._is_starting:
            self._last = None  # It is on the disk already, or is the script's initial state.

    def votes(self) -> tuple[bool, bool, bool]:
        """Return the flags that each commit combines over the ranks, for `after_save`."""
        is_busy = self._last_queued is not None and not self._last_queued.has_ended
        return rank() == 0 and time.monotonic() >= self._due, is_busy, self._has_lost_folder

    @contextlib.contextmanager
    def committing(self) -> Iterator[None]:
        """Return the context of a commit, which all ranks finish if one does."""
        self._is_committing = True
        try:
            yield
        finally:
            self._is_committing = False
            if (deferred := self._deferred_signal) is not None:
                self._deferred_signal = None
                deferred()

    def after_save(self, is_due: bool, is_busy: bool, has_lost_folder: bool) -> None:
        """Take the new snapshot as the last commit, and start writing it if that is due."""
        if has_lost_folder:
            raise PermanentHorovodInternalError(f"Another job has taken over {self._root}")
        if self._position is None:  # A reset callback commits before the first sync.
            return
        self._note_snapshot()
        if is_due and not is_busy:
            self._due = time.monotonic() + self._interval
            if self._last is not None:
                self._last.is_final = False
            self._start_write()

    # ---- Loading ----

    def _folder_of(self, run: int) -> Path:
        return self._root / f"run-{run}"

    def _resume(self, folder: Path) -> int:
        """Load the newest good commit, if there is one. Return the highest number in use."""
        cannot = f"Cannot resume from {folder}"
        found = self._on_rank_0(cannot, lambda: _scan(folder))
        damaged: dict[StoredCommit, str] = {}
        for commit in (each for each, is_complete in found if is_complete):
            files, damage = self._verify(commit)
            if damage is not None:
                damaged[commit] = damage
                continue
            self._on_every_rank(
                f"Cannot resume from {commit.folder}. To start afresh, remove {self._root} or "
                "choose another folder. The cause",
                lambda: self._state._import(rank() == 0, commit.folder, files),  # noqa: B023
            )
            self._on_rank_0(cannot, lambda: _announce(commit, found, damaged))  # noqa: B023
            break
        else:
            if damaged:
                findings = "; ".join(f"in {key.folder.name}, {it}" for key, it in damaged.items())
                raise PermanentHorovodInternalError(
                    f"{cannot}, where every commit is damaged: {findings}. To start afresh, remove "
                    f"{self._root} or choose another folder"
                )
            if rank() == 0:
                kind = "no commit that was written to its end" if found else "no commit yet"
                _say(f"Starting from the beginning, since {folder} has {kind}")
        return found[0][0].number if found else 0

    def _verify(self, commit: StoredCommit) -> tuple[list[File], str | None]:
        """Return the files of a commit, and its damage or None. The ranks share the reading."""

        def list_files() -> tuple[list[File], str | None]:
            try:
                return commit.list_files(), None
            except DamageError as damage:
                return [], str(damage)

        def read_share() -> list[str | None]:
            return [find_wrong_checksum(commit.folder, each) for each in files[rank() :: size()]]

        cannot = f"Cannot resume from {commit.folder}"
        files, damage = self._on_rank_0(cannot, list_files)
        findings = (each for share in self._on_every_rank(cannot, read_share) for each in share)
        return files, damage or next(filter(None, findings), None)

    def _on_rank_0(self, failure: str, action: Callable[[], _Result]) -> _Result:
        result: Any = self._on_every_rank(failure, lambda: action() if rank() == 0 else None)[0]
        return result  # type: ignore[no-any-return]

    @staticmethod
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

    def _check_owner(self) -> None:
        if not self._is_ours():
            raise OSError(
                "it is not the folder that horovodrun has locked. Every host must share it"
            )

    def _is_ours(self) -> bool:
        """Return whether the lock file names this job. Some file systems enforce no locks."""
        with contextlib.suppress(FileNotFoundError):
            owner = (self._root / "lock").read_text(errors="replace")
            return owner == os.environ.get("HOROVOD_RESUME_OWNER")
        return False

    # ---- Writing ----

    def _note_snapshot(self) -> None:
        assert self._position is not None
        run, number, token = self._position = self._position._replace(
            number=self._position.number + 1
        )
        writers, self._is_sharded = self._state._export(rank() == 0)
        parts = size() if self._is_sharded else 1
        commit = StoredCommit.new(self._folder_of(run), number, token, parts)
        self._last = _Write(commit, rank(), writers) if rank() < parts else None

    def _start_write(self) -> _Write | None:
        """Queue the last commit. A signal handler may interrupt this, and queue it too."""
        last = self._last
        if last is not None and last.has_failed:
            last = self._last = _Write(last.commit, last.part, last.writers)
        if last is not None:
            self._queue.put(last)
            self._last_queued = last
        return last

    def _write_last_commit(self) -> None:
        """Wait until it is written. This polls, since a signal handler must take no lock."""
        if os.getpid() != self._process:  # A forked child has no thread that writes.
            return
        write, interruption = self._start_write() or self._last_queued, None
        while write is not None and not write.has_ended:
            try:
                time.sleep(_POLL_SECONDS)
            except Exception as error:  # A data loader raises if its workers got the signal too.
                interruption = error
        with contextlib.suppress(OSError):
            if write is not None and not write.has_failed and write.commit.is_complete():
                _say(f"Wrote {write.commit.folder}")
        if interruption is not None:
            raise interruption

    def _write_in_background(self) -> None:
        while (write := self._queue.get()) is not None:
            try:
                if not write.has_ended:
                    self._write(write)
                    write.writers = {}  # They hold the snapshot.
            except Exception as error:
                write.has_failed = True
                _say(
                    f"WARNING: Cannot write {write.commit.folder}: {error}. A restart would "
                    "resume from the last commit that was written"
                )
            write.has_ended = True

    def _write(self, write: _Write) -> None:
        commit = write.commit
        if not self._is_ours():
            self._has_lost_folder = (self._root / "lock").exists()
            raise OSError(f"{self._root} has been removed, or another job has taken it over")
        if write.part == 0:
            make_room_for(commit, are_others_writing=write.is_final)
        commit.write_part(write.part, write.writers)

    # ---- SIGTERM ----

    def _on_sigterm(self, number: int, frame: FrameType | None) -> None:
        former = self._former_handler
        is_fatal = former == signal.SIG_DFL
        is_sharded = self._is_sharded and os.getpid() == self._process
        if is_fatal:  # A data loader's handler would raise as its workers die, even in a commit.
            signal.signal(signal.SIGCHLD, lambda *_: None)
        if self._is_committing and is_sharded:
            # Other ranks may finish this commit, and all must write their parts of the same one.
            self._deferred_signal = lambda: self._on_sigterm(number, frame)
            timer = threading.Timer(_COMMIT_SECONDS, self._start_write)
            timer.daemon = True
            timer.start()
            return
        try:
            if is_fatal and is_sharded:
                # Other ranks may be waiting for this one where Python runs no signal handler.
                self._start_write()
                with contextlib.suppress(HorovodInternalError, ValueError):
                    _native.abort("got SIGTERM")
            self._write_last_commit()
        finally:
            if is_fatal:
                signal.signal(number, signal.SIG_DFL)
                os.kill(os.getpid(), number)
            elif callable(former):
                former(number, frame)


def _scan(folder: Path) -> list[tuple[StoredCommit, bool]]:
    """Return the commits, the newest first, and whether each is complete."""
    folder.mkdir(exist_ok=True)
    flush_folder(folder.parent)
    # Some file systems show another owner than the user who writes.
    with tempfile.TemporaryFile(dir=folder) as probe:
        trusted = 0, os.fstat(probe.fileno()).st_uid
    commits = list_commits(folder)
    for path in (each for commit in commits for each in commit.folder.iterdir()):
        if path.lstat().st_uid not in trusted:
            raise PermissionError(
                f"{path} belongs to another user, and loading a commit can run any code. If you "
                "trust it, resume from a copy of your own"
            )
    return [(each, each.is_complete()) for each in commits]


def _announce(
    chosen: StoredCommit, found: list[tuple[StoredCommit, bool]], damaged: dict[StoredCommit, str]
) -> None:
    for commit, _ in found[: found.index((chosen, True))]:
        if commit in damaged:
            commit.set_aside()
        fault = (
            f"is damaged: {damaged[commit]}" if commit in damaged else "was not written to its end"
        )
        _say(f"WARNING: {commit.folder} {fault}")
    written = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(chosen.folder.stat().st_mtime))
    _say(f"Resuming from {chosen.folder}, which was written at {written}")


def _say(text: str) -> None:
    # Not `print`, whose lock a signal may have interrupted the main thread with.
    with contextlib.suppress(OSError):
        os.write(2, os.fsencode(f"horovod: {text}\n"))
