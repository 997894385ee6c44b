"""Files that survive a power cut, and whose damage shows. All kinds of checkpoint use them."""

from __future__ import annotations

import errno
import functools
import os
import zlib
from pathlib import Path
from typing import Any, BinaryIO, Callable, NamedTuple

# Writes the contents of a file to the stream that it is given.
Writer = Callable[[Any], object]

_CHUNK_BYTES = 8 << 20


class File(NamedTuple):
    """What a manifest records of a file."""

    name: str
    bytes: int
    crc32: int


def write_durably(path: Path, write: Writer) -> File:
    """Create a file, and return once its contents are on the disk."""
    with path.open("wb") as file:
        stream = _ChecksummingStream(file)
        try:
            write(stream)
        except Exception as error:
            raise (stream.error or error) from None  # PyTorch hides the cause of a failed write.
        file.flush()
        os.fsync(file.fileno())
        return File(path.name, file.tell(), stream.crc32)


def flush_folder(folder: Path) -> None:
    """Return once the names in `folder` are on the disk."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some file systems cannot flush a folder.
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def find_wrong_size(folder: Path, file: File) -> str | None:
    """Describe the damage if the file is missing, or has another size."""
    if not (folder / file.name).is_file():
        return f"{file.name} is missing"
    found = (folder / file.name).stat().st_size
    return None if found == file.bytes else f"{file.name} has {found} bytes instead of {file.bytes}"


def find_wrong_checksum(folder: Path, file: File) -> str | None:
    """Read the whole file, and describe the damage if it has changed."""
    crc32 = 0
    with (folder / file.name).open("rb") as stream:
        for chunk in iter(functools.partial(stream.read, _CHUNK_BYTES), b""):
            crc32 = zlib.crc32(chunk, crc32)
    return None if crc32 == file.crc32 else f"{file.name} does not have its checksum"


class _ChecksummingStream:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self.crc32 = file, 0
        self.error: OSError | None = None

    def write(self, data: Any) -> int:
        self.crc32 = zlib.crc32(data, self.crc32)
        try:
            return self._file.write(data)
        except OSError as error:
            self.error = error
            raise

    def flush(self) -> None:
        """Do nothing, since `write_durably` flushes at the end."""
