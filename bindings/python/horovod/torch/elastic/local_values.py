"""The values of a TorchState that stay on their rank, since they cannot be copied."""

from __future__ import annotations

import contextlib
import functools
import operator
import warnings
from typing import Any, Callable, Iterable

import torch

from horovod.torch.state_transfer import Path, References, children_of, find

_Copier = Callable[[Any, References], Any]


class LocalValues:
    """Finds them, such as a log writer, by trying to copy them, and remembers them."""

    def __init__(self) -> None:
        self._by_id: dict[int, object] = {}
        self._reported: set[str] = set()

    def attempt(self, copier: _Copier, values: dict[str, Any], references: References) -> Any:
        """Return `copier(values, references)`, with what it fails on among the references."""
        for key, value in self._by_id.items():
            references.add(("local", key), value)
        with contextlib.suppress(Exception):
            return copier(values, references)
        for name, value in values.items():
            self._isolate(copier, value, (name,), references, {id(values)})
        return copier(values, references)

    def paths_in(self, values: dict[str, Any]) -> list[Path]:
        """Return where the local values are."""
        return [path for path, _ in self._find(values)]

    def forget_all_but(self, values: dict[str, Any]) -> None:
        """Let go of those that the script has replaced."""
        self._by_id = {id(value): value for _, value in self._find(values)}

    def _find(self, values: dict[str, Any]) -> Iterable[tuple[Path, Any]]:
        return find(values, lambda each: id(each) in self._by_id) if self._by_id else ()

    def _isolate(
        self, copier: _Copier, value: object, path: Path, references: References, seen: set[int]
    ) -> None:
        """Make the smallest parts of `value` local that `copier` fails on."""
        if id(value) in seen or _failure_of(copier, value, references) is None:
            return
        seen.add(id(value))
        for key, child in children_of(value):
            self._isolate(copier, child, (*path, key), references, seen)
        if (failure := _failure_of(copier, value, references)) is None:
            return
        self._by_id[id(value)] = value
        references.add(("local", id(value)), value)
        label = f"state.{path[0]}" + "".join(f"[{key!r}]" for key in path[1:])
        if label not in self._reported:
            self._reported.add(label)
            warnings.warn(
                f"{label}, a {type(value).__name__}, cannot be copied ({failure}). It stays local: "
                "restore and sync leave it as it is on each rank",
                stacklevel=1,
            )


def refer_to_own(references: References, own: dict[str, Any], paths: Iterable[Path]) -> None:
    """Let what `own` has at these paths stand for the root's local values, or else None."""
    for index, path in enumerate(paths):
        with contextlib.suppress(LookupError, TypeError):
            references.add(("local", index), functools.reduce(operator.getitem, path, own))


def keep_own(values: dict[str, Any], own: dict[str, Any], paths: Iterable[Path]) -> None:
    """Put into `values` what `own` has at these paths."""
    for path in paths:
        with contextlib.suppress(LookupError, TypeError):  # One of the two has nothing there.
            _graft(values, own, path)


def _graft(target: Any, source: Any, path: Path) -> Any:
    key, rest = path[0], path[1:]
    child = _graft(target[key], source[key], rest) if rest else source[key]
    if not isinstance(target, tuple):
        target[key] = child
        return target
    items = [child if index == key else each for index, each in enumerate(target)]
    return getattr(type(target), "_make", type(target))(items)  # A named tuple has `_make`.


def _failure_of(copier: _Copier, value: object, references: References) -> str | None:
    try:
        copier(value, references)
    except Exception as error:
        # A lack of memory says nothing about the value.
        if torch.is_tensor(value) or isinstance(error, (MemoryError, torch.cuda.OutOfMemoryError)):
            raise
        return repr(error)
    return None
