"""A checkpoint is a folder with a file for each rank's piece, and a manifest that lists them."""

from __future__ import annotations

import contextlib
import io
import json
import os
import re
import secrets
import zlib
from pathlib import Path
from typing import Any, Callable, NamedTuple, TypeVar, Union

import torch

from horovod.torch.sharding.pieces import (
    WHOLE,
    Piece,
    Place,
    copy_to_host,
    cut,
    is_stretch,
    join,
    map_values,
    sources,
)
from horovod.torch.sharding.plain_form import to_plain
from horovod.torch.sharding.shards import Shards, Source
from horovod.torch.sharding.transfer import check_same_version, hear_from_all, serialize

Folder = Union[str, "os.PathLike[str]"]

_FORMAT = "horovod.torch.ShardedOptimizer"
_VERSION = 1
_MANIFEST = "manifest.json"
_PIECE_NAME = re.compile(r"shard-[0-9a-f]+-\d+-of-\d+\.pt")
_LARGEST_MANIFEST = 64 << 20
# Before PyTorch 2.1, that mode cannot read a float.
_CAN_REFUSE_CODE = torch.__version__ >= "2.1"

_Result = TypeVar("_Result")


class _File(NamedTuple):
    name: str
    bytes: int
    crc32: int


class _Manifest(NamedTuple):
    optimizer: str
    shapes: list[list[int]]
    files: list[_File]


def save(shards: Shards, path: Folder) -> None:
    """Write the state of all members. An earlier checkpoint stays whole until this one is."""
    if not shards.process_set.included():  # Its own state would take the place of theirs.
        return
    folder, (position, size) = Path(path), shards.place
    check_same_version(shards)
    name = f"shard-{hear_from_all(shards, secrets.token_hex(6))[0]}-{position}-of-{size}.pt"
    piece = _without_foreign_numbers(copy_to_host(shards.describe()))
    try:
        files = _on_all(shards, folder, lambda: _write_piece(folder / name, piece))
        manifest = _Manifest(shards.kind, piece["shapes"], files)
        _on_all(shards, folder, lambda: _publish(folder, manifest) if position == 0 else None)
    except OSError:
        with contextlib.suppress(OSError):
            (folder / name).unlink()
        raise
    shards.source = None  # It may be the checkpoint that has just been replaced.


def open_source(path: Folder, kind: str | None = None) -> Source:
    """Check all that needs no piece to be read. `kind` is the class that must have written it."""
    folder = Path(path).absolute()
    manifest = _read_manifest(folder)
    if kind not in (None, manifest.optimizer):
        raise ValueError(
            f"{folder} holds the state of {manifest.optimizer}, but this optimizer is {kind}"
        )
    for file in manifest.files:
        if not (folder / file.name).is_file():
            raise _damage(folder, f"{file.name} is missing")
        if (found := (folder / file.name).stat().st_size) != file.bytes:
            raise _damage(folder, f"{file.name} has {found} bytes instead of {file.bytes}")

    def read(place: Place) -> Piece:
        size = len(manifest.files)
        needed = sources(place, size, manifest.shapes)
        # Copies, so that only one file is in memory at a time.
        return join(
            [copy_to_host(cut(_read_piece(folder, manifest, each), place)) for each in needed]
        )

    return Source(read, manifest.files[0].name)


def read_sharded_checkpoint(path: Folder) -> dict[str, Any]:
    """Return what `ShardedOptimizer.save_checkpoint` wrote, as a plain optimizer's `state_dict`.

    It needs neither a job nor the model.

    Raises:
        FileNotFoundError: There is no such folder.
        ValueError: It is damaged, or no such checkpoint.
    """
    return to_plain(open_source(path).read(WHOLE))


def _on_all(shards: Shards, folder: Path, action: Callable[[], _Result]) -> list[_Result]:
    """Return each member's result, or raise on all if one fails."""
    try:
        outcome: tuple[Any, str] = action(), ""
    except Exception as error:
        outcome = None, f"{type(error).__name__}: {error}"
    outcomes = hear_from_all(shards, outcome)
    for position, (_, failure) in enumerate(outcomes):
        if failure:
            raise OSError(f"Shard {position} of {folder} could not be saved. {failure}")
    return [result for result, _ in outcomes]


def _without_foreign_numbers(value: Any) -> Any:
    """A scheduler may leave one of NumPy's in the options, which loading would refuse."""
    if isinstance(value, dict):
        return {key: _without_foreign_numbers(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_without_foreign_numbers, value))
    return value.tolist() if type(value).__module__ == "numpy" else value


def _deserialize(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=_CAN_REFUSE_CODE)


def _write_piece(path: Path, piece: Piece) -> _File:
    # Better to learn now than at the restart that some option is an object which cannot be loaded.
    outline = map_values(piece, lambda index, key, value: None if is_stretch(value) else value)
    _deserialize(bytes(serialize(outline)))
    data = serialize(piece)
    path.parent.mkdir(parents=True, exist_ok=True)
    _write_durably(path, data)
    return _File(path.name, len(data), zlib.crc32(data))


def _write_durably(path: Path, data: bytes | memoryview) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _publish(folder: Path, manifest: _Manifest) -> None:
    target = folder / _MANIFEST
    if (
        target.is_file()
        and target.stat().st_size > 0
        and _FORMAT.encode() not in target.read_bytes()
    ):
        raise FileExistsError(f"{target} is not ours, and would be overwritten")
    files = [each._asdict() for each in manifest.files]
    record = {"format": _FORMAT, "version": _VERSION, **manifest._asdict(), "files": files}
    draft = folder / f".{_MANIFEST}.{os.getpid()}"
    _write_durably(draft, json.dumps(record).encode())
    draft.replace(target)
    # From here on the checkpoint stands, whatever fails. Old pieces go only once that is on disk.
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
        current = {each.name for each in manifest.files}
        for each in folder.iterdir():
            if _PIECE_NAME.fullmatch(each.name) and each.name not in current:
                each.unlink()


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
        files = [_File(**each) for each in record["files"]]
        shapes = [list(map(int, shape)) for shape in record["shapes"]]
        if files and all(_PIECE_NAME.fullmatch(each.name) for each in files):
            return _Manifest(record["optimizer"], shapes, files)
    except (KeyError, TypeError, ValueError):
        pass
    raise _damage(folder, f"{_MANIFEST} is incomplete")


def _read_piece(folder: Path, manifest: _Manifest, position: int) -> Piece:
    file = manifest.files[position]
    data = (folder / file.name).read_bytes()
    if zlib.crc32(data) != file.crc32:
        raise _damage(folder, f"{file.name} does not have its checksum")
    piece: Piece = _deserialize(data)
    if piece["place"] != (position, len(manifest.files)) or piece["shapes"] != manifest.shapes:
        raise _damage(folder, f"{file.name} is not the piece that {_MANIFEST} lists")
    return piece


def _damage(folder: Path, finding: str) -> ValueError:
    return ValueError(f"The checkpoint {folder} is damaged: {finding}")
