"""The commits that `horovodrun --resume-dir` keeps on disk.

Each rank that has a part of a commit writes its files, and then a manifest of them. A commit is
complete once all its manifests are there, so the ranks can write it without communicating.
docs/reference/formats.md has the layout.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import shutil
from pathlib import Path
from typing import Mapping, NamedTuple

from horovod.common.durable import File, Writer, find_wrong_size, flush_folder, write_durably

_FORMAT = "horovod.elastic.State"
_VERSION = 1
_COMMIT_NAME = re.compile(r"commit-([0-9]+)-[0-9a-f]+-of-([1-9][0-9]{0,4})")
_FILE_NAME = re.compile(r"\w[\w.-]*")


class DamageError(Exception):
    """A commit was complete, but has changed since."""


class StoredCommit(NamedTuple):
    """The folder of one commit, which need not be complete, or even exist."""

    folder: Path
    number: int
    parts: int

    @classmethod
    def new(cls, parent: Path, number: int, token: str, parts: int) -> StoredCommit:
        """Name a commit. `token` keeps apart the commits of different sets of workers."""
        return cls(parent / f"commit-{number}-{token}-of-{parts}", number, parts)

    def write_part(self, part: int, writers: Mapping[str, Writer]) -> None:
        """Write one rank's files, by name. If that fails, remove them to free the space."""
        draft = self.folder / f".part-{part}.json"
        try:
            self.folder.mkdir(exist_ok=True)
            files = [write_durably(self.folder / name, each) for name, each in writers.items()]
            record = {"format": _FORMAT, "version": _VERSION, "files": [f._asdict() for f in files]}
            write_durably(draft, lambda stream: stream.write(json.dumps(record).encode()))
            flush_folder(self.folder)
            draft.replace(self._manifest_of(part))
        except Exception:
            for path in (self._manifest_of(part), draft, *map(self.folder.joinpath, writers)):
                with contextlib.suppress(OSError):
                    path.unlink()
            raise
        flush_folder(self.folder)
        flush_folder(self.folder.parent)

    def is_complete(self) -> bool:
        """Return whether every part has been written."""
        return {self._manifest_of(each).name for each in range(self.parts)} <= set(
            os.listdir(self.folder)
        )

    def list_files(self) -> list[File]:
        """Return the files of a complete commit, in the order of the parts, and check their sizes.

        Raises:
            DamageError: A manifest cannot be read, or a file is missing or has another size.
            ValueError: A newer release has written it.
        """
        files = [each for part in range(self.parts) for each in self._read_manifest(part)]
        for each in files:
            if (finding := find_wrong_size(self.folder, each)) is not None:
                raise DamageError(finding)
        return files

    @property
    def last_mark(self) -> Path:
        """The file that names the commit with which the function has returned."""
        return self.folder.with_name("finished")

    def mark_as_last(self) -> None:
        """Write that file. It counts only once the commit is complete."""
        write_durably(self.last_mark, lambda stream: stream.write(self.folder.name.encode()))

    def is_last(self) -> bool:
        """Return whether the function has returned with this commit."""
        return self.last_mark.exists() and self.last_mark.read_bytes() == self.folder.name.encode()

    def set_aside(self) -> None:
        """Rename a faulty commit, so that it is neither used nor deleted."""
        self.folder.rename(self.folder.with_name(f"damaged-{self.folder.name}"))

    def _manifest_of(self, part: int) -> Path:
        return self.folder / f"part-{part}.json"

    def _read_manifest(self, part: int) -> list[File]:
        path = self._manifest_of(part)
        try:
            record = json.loads(path.read_bytes())
            kind, version = record["format"], record["version"]
            files = [File(**each) for each in record["files"]] if version == _VERSION else []
            is_sound = kind == _FORMAT and all(_FILE_NAME.fullmatch(each.name) for each in files)
        except (KeyError, RecursionError, TypeError, ValueError):
            is_sound = False
        if not is_sound:
            raise DamageError(f"{path.name} is not a manifest")
        if version != _VERSION:
            raise ValueError(
                f"it has version {version!r} of the format, and this release reads version "
                f"{_VERSION}; use a newer one"
            )
        return files


def list_commits(parent: Path) -> list[StoredCommit]:
    """Return the commits in a folder, the newest first."""
    matches = filter(None, map(_COMMIT_NAME.fullmatch, sorted(os.listdir(parent))))
    commits = (StoredCommit(parent / each[0], int(each[1]), int(each[2])) for each in matches)
    return sorted(commits, key=lambda each: each.number, reverse=True)


def is_locked_for_us(root: Path) -> bool:
    """Return whether the lock file names this job. Some file systems enforce no locks."""
    with contextlib.suppress(FileNotFoundError):
        return (root / "lock").read_text(errors="replace") == os.environ.get("HOROVOD_RESUME_OWNER")
    return False


def delete_old_commits(parent: Path, below: float = math.inf, is_alone: bool = False) -> None:
    """Delete the commits whose numbers are `below` this one, except for the newest good one.

    Unless this writer `is_alone`, newer ones that are unfinished stay too.
    """
    has_good_one = False
    for each in list_commits(parent):
        with contextlib.suppress(OSError, ValueError):  # What is in doubt stays.
            if each.number >= below:
                continue
            if has_good_one or (is_alone and not each.is_complete()):
                # Without its manifests, a folder that is half deleted does not look damaged.
                for manifest in each.folder.glob("part-*.json"):
                    manifest.unlink()
                shutil.rmtree(each.folder)
            elif each.is_complete():
                with contextlib.suppress(DamageError):
                    has_good_one = bool(each.list_files())
