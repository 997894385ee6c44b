"""Sharded checkpoints: a folder with a file for each rank's piece, and a manifest of the files."""

from __future__ import annotations

import contextlib
import functools
import io
import json
import os
import re
import secrets
import signal
import socket
import threading
import zlib
from pathlib import Path
from typing import Any, Callable, Iterator, NamedTuple, TypeVar, Union

import torch

from horovod.common.durable import File, find_wrong_size, flush_folder, write_durably
from horovod.torch.internals import is_pytorch_at_least
from horovod.torch.sharding.pieces import (
    WHOLE,
    Piece,
    Place,
    copy_to_host,
    cut,
    is_shard,
    join,
    map_values,
    sources,
    to_plain,
)
from horovod.torch.sharding.shards import Shards, Source
from horovod.torch.sharding.transfer import allgather_among_members, check_same_version, serialize

Folder = Union[str, "os.PathLike[str]"]

_FORMAT = "horovod.torch.ShardedOptimizer"
_VERSION = 1
_MANIFEST = "manifest.json"
_PIECE_NAME = re.compile(r"shard-[0-9a-f]+-\d+-of-\d+\.pt")
_DRAFT_NAME = re.compile(r"\.manifest\.json\.[0-9a-f]+")
_LARGEST_MANIFEST = 64 << 20
# Before PyTorch 2.1, `weights_only` loading cannot read a float.
_CAN_REFUSE_CODE = is_pytorch_at_least("2.1")

_being_saved: set[Path] = set()
_Result = TypeVar("_Result")


class _Manifest(NamedTuple):
    optimizer: str
    shapes: list[list[int]]
    files: list[File]


class _FolderScan(NamedTuple):
    """What a member finds in the folder before a save."""

    token: str  # The first member's token becomes part of the new files' names.
    location: tuple[str, Path]  # Each host may have its own folder.
    listed: set[str] | None  # The result of `_listed_in`.


def save(shards: Shards, path: Folder) -> None:
    """Write the state of all members. An earlier checkpoint stays intact until this one is done."""
    if not shards.process_set.included():  # A non-member would overwrite the members' checkpoint.
        return
    folder = Path(path).absolute()
    if folder in _being_saved:  # A save from a signal handler would delete this save's files.
        raise RuntimeError(f"save_checkpoint was called during another save to {folder}")
    lockstep = _Lockstep(lambda value: allgather_among_members(shards, value))
    with lockstep.holding_signals():
        _being_saved.add(folder)
        try:
            check_same_version(shards)
            _save(shards, folder, lockstep)
        finally:
            _being_saved.discard(folder)


def _save(shards: Shards, folder: Path, lockstep: _Lockstep) -> None:
    """Save in lockstep. Only `_reclaim` deletes files, and never one that a manifest lists."""
    position, size = shards.place

    def unsaved(failed: int) -> str:
        return f"Shard {failed} of {folder} could not be saved."

    scans = lockstep.run(lambda: _scan_folder(folder), unsaved)
    token, earlier = scans[0].token, [each.listed for each in scans]
    is_first_here = [each.location for each in scans].index(scans[position].location) == position

    def reclaim(listed: list[set[str] | None]) -> None:
        if is_first_here:
            _reclaim(folder, listed)

    lockstep.run(lambda: reclaim(earlier), unsaved)
    name, draft = f"shard-{token}-{position}-of-{size}.pt", folder / f".{_MANIFEST}.{token}"
    try:
        files = lockstep.run(lambda: _write_piece(folder / name, shards), unsaved)
        lockstep.run(lambda: None if position else _write_manifest(draft, shards, files), unsaved)
    except OSError:
        if not lockstep.was_interrupted:  # After an interrupt, leave the cleanup to the next save.
            lockstep.run(lambda: reclaim(earlier), unsaved)
        raise

    shards.source = None  # The source may be the checkpoint that is about to be replaced.
    current = lockstep.run(
        lambda: _publish(draft, name) if position == 0 else set(),
        lambda failed: f"{folder} holds the earlier checkpoint or this one: shard {failed} had a",
    )
    lockstep.run(
        lambda: reclaim(current),
        lambda failed: f"{folder} has been saved, but then shard {failed} had a",
    )


def open_source(path: Folder, kind: str | None = None) -> Source:
    """Open a checkpoint without reading its pieces. `kind` is the optimizer class to expect."""
    folder = Path(path).absolute()
    manifest = _read_manifest(folder)
    if kind not in (None, manifest.optimizer):
        raise ValueError(
            f"{folder} holds the state of {manifest.optimizer}, but this optimizer is {kind}"
        )
    for file in manifest.files:
        if (finding := find_wrong_size(folder, file)) is not None:
            raise _damage(folder, finding)
    return source_of(folder, manifest.files, manifest.shapes)


def source_of(folder: Path, files: list[File], shapes: list[list[int]]) -> Source:
    """Return a source that reads these results of `write_piece`, which are in rank order."""

    def read(place: Place) -> Piece:
        pieces = (
            _read_piece(folder, files, shapes, at) for at in sources(place, len(files), shapes)
        )
        # Copy each part, so that only one file is in memory at a time.
        return join([copy_to_host(cut(each, place)) for each in pieces])

    return Source(read, f"{files[0].name} {files[0].crc32}")


def write_piece(piece: Piece, stream: Any) -> None:
    """Write a piece whose tensors are CPU copies."""
    piece = _without_foreign_numbers(piece)
    # Try loading the options now, so that one that cannot be loaded fails the save and not the
    # restart.
    outline = map_values(piece, lambda index, key, value: None if is_shard(value) else value)
    _deserialize(bytes(serialize(outline)))
    torch.save(piece, stream)


def read_sharded_checkpoint(path: Folder) -> dict[str, Any]:
    """Read a checkpoint of a `ShardedOptimizer` as a plain optimizer's `state_dict`.

    It needs neither a job nor the model.

    Args:
        path: The folder that `save_checkpoint` wrote.

    Raises:
        FileNotFoundError: There is no such folder.
        ValueError: The folder is damaged, or is not a sharded checkpoint.
    """
    return to_plain(open_source(path).read(WHOLE))


def _scan_folder(folder: Path) -> _FolderScan:
    target = folder / _MANIFEST
    if target.is_file() and (text := target.read_bytes()) and _FORMAT.encode() not in text:
        raise FileExistsError(f"{target} is not ours, and would be overwritten")
    return _FolderScan(secrets.token_hex(6), (socket.gethostname(), folder), _listed_in(folder))


def _listed_in(folder: Path) -> set[str] | None:
    """Return the files that the checkpoint needs even after a power cut, or None if unsure."""
    try:
        os.stat(folder / _MANIFEST)
    except FileNotFoundError:
        return set()
    try:
        names = {each.name for each in _read_manifest(folder).files}
        flush_folder(folder)  # Until the flush, a power cut could bring back the previous manifest.
    except (OSError, ValueError):
        return None
    return names


def _reclaim(folder: Path, listed: list[set[str] | None]) -> None:
    """Delete the leftovers of earlier saves. What cannot be deleted is left to the next save."""
    with contextlib.suppress(Exception):
        listed = [*listed, _listed_in(folder)]
        if None in listed:
            return
        needed = {name for names in listed for name in names or ()}
        for name in set(os.listdir(folder)) - needed:
            if _PIECE_NAME.fullmatch(name) or _DRAFT_NAME.fullmatch(name):
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    os.unlink(folder / name)


def _without_foreign_numbers(value: Any) -> Any:
    """Convert NumPy numbers, which a scheduler may leave in the options and loading refuses."""
    if isinstance(value, dict):
        return {key: _without_foreign_numbers(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_without_foreign_numbers, value))
    return value.tolist() if type(value).__module__ == "numpy" else value


def _deserialize(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=_CAN_REFUSE_CODE)


def _write_piece(path: Path, shards: Shards) -> File:
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_durably(path, functools.partial(write_piece, copy_to_host(shards.describe())))


def _write_manifest(path: Path, shards: Shards, files: list[File]) -> None:
    shapes = [list(each.shape) for each in shards.parameters()]
    record = {"format": _FORMAT, "version": _VERSION, "optimizer": shards.kind, "shapes": shapes}
    text = json.dumps({**record, "files": [f._asdict() for f in files]})
    write_durably(path, lambda stream: stream.write(text.encode()))


def _publish(draft: Path, own_piece: str) -> set[str] | None:
    """Rename the draft to the manifest, and return the result of `_listed_in`."""
    try:
        draft.replace(draft.with_name(_MANIFEST))
    except Exception:
        # A file server may report an error for a rename that it has done.
        if own_piece not in (_listed_in(draft.parent) or ()):
            raise
    with contextlib.suppress(Exception):  # The checkpoint is saved, even if this fails.
        return _listed_in(draft.parent)
    return None


def _read_manifest(folder: Path) -> _Manifest:
    path = folder / _MANIFEST
    if not folder.exists():
        raise FileNotFoundError(f"There is no checkpoint at {folder}")
    if not path.is_file() or path.stat().st_size > _LARGEST_MANIFEST:
        raise ValueError(
            f"{folder} is no folder that save_checkpoint has finished, with its {_MANIFEST}. "
            "For a file with a state_dict, use torch.load and load_state_dict"
        )
    try:
        record = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise _damage(folder, f"{_MANIFEST} cannot be read: {error}") from None
    if not isinstance(record, dict) or record.get("format") != _FORMAT:
        raise ValueError(f"{path} was not written by ShardedOptimizer")
    if record.get("version") != _VERSION:
        raise ValueError(
            f"{folder} has version {record.get('version')!r} of the format, and this release reads "
            f"version {_VERSION}; use a newer one"
        )
    try:
        files = [File(**each) for each in record["files"]]
        shapes = [list(map(int, shape)) for shape in record["shapes"]]
        if files and all(_PIECE_NAME.fullmatch(each.name) for each in files):
            return _Manifest(record["optimizer"], shapes, files)
    except (KeyError, TypeError, ValueError):
        pass
    raise _damage(folder, f"{_MANIFEST} is incomplete")


def _read_piece(folder: Path, files: list[File], shapes: list[list[int]], position: int) -> Piece:
    file = files[position]
    data = (folder / file.name).read_bytes()
    if zlib.crc32(data) != file.crc32:
        raise _damage(folder, f"{file.name} does not have its checksum")
    piece: Piece = _deserialize(data)
    if piece["place"] != (position, len(files)) or piece["shapes"] != shapes:
        raise _damage(folder, f"{file.name} is not the piece that {_MANIFEST} lists")
    piece.setdefault("extras", {})
    return piece


def _damage(folder: Path, finding: str) -> ValueError:
    return ValueError(f"The checkpoint {folder} is damaged: {finding}")


class _Lockstep:
    """Runs local actions on all members together, so that all fail or none does.

    An exception from a signal handler ends an action immediately, but never the exchange of
    results: a rank that left during that exchange would leave the others waiting, or with a
    different outcome. So the exception is deferred until all members know of it. A second Ctrl-C is
    not deferred.
    """

    def __init__(self, gather: Callable[[Any], list[Any]]) -> None:
        """`gather` returns the list of all members' arguments."""
        self.was_interrupted = False  # On any member.
        self._gather = gather
        self._interruption: BaseException | None = None
        self._is_acting = False

    @contextlib.contextmanager
    def holding_signals(self) -> Iterator[None]:
        """Return the context in which `run` must be called."""
        originals = {}
        try:
            # Only the main thread runs signal handlers.
            if threading.current_thread() is threading.main_thread():
                for number in signal.valid_signals():
                    if callable(handler := signal.getsignal(number)):
                        wrapper = functools.partial(self._handle, handler)
                        originals[number] = handler, wrapper
                        signal.signal(number, wrapper)
            yield
        finally:
            for number, (handler, wrapper) in originals.items():
                if signal.getsignal(number) is wrapper:  # A handler may have installed another.
                    signal.signal(number, handler)
            if self._interruption is not None:
                raise self._interruption

    def run(self, action: Callable[[], _Result], describe: Callable[[int], str]) -> list[_Result]:
        """Run `action`, and return the results of all members.

        Raises:
            OSError: On all members, if one has failed. The message starts with
                `describe(position)`. On a member that was interrupted, `holding_signals` raises
                that exception instead.
        """
        result, error = None, None
        try:
            try:
                self._is_acting = True
                if self._interruption is None:
                    result = action()
            finally:
                self._is_acting = False
        except Exception as failure:
            error = failure
        except BaseException as interruption:
            self._interruption = interruption
        # This waits for the slowest member. A signal during the wait counts as a failure of this
        # action.
        results = self._gather(result)
        cause = self._interruption or error
        report = None if cause is None else f"{type(cause).__name__}: {cause}"
        reports = self._gather((report, self._interruption is not None))
        self.was_interrupted = any(was_interrupted for _, was_interrupted in reports)
        for position, (report, _) in enumerate(reports):
            if report is not None:
                raise OSError(f"{describe(position)} {report}") from error
        return results

    def _handle(self, handler: Callable[..., object], *arguments: Any) -> None:
        try:
            handler(*arguments)
        except BaseException as interruption:
            is_repeated = self._interruption is not None
            self._interruption = interruption
            if self._is_acting or (is_repeated and isinstance(interruption, KeyboardInterrupt)):
                self._is_acting = False
                raise
