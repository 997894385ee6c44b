"""Takes a pytree apart into the arrays that are sent, and puts the results together again."""

from __future__ import annotations

from typing import Any, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from horovod.common.compression import Compressor, NoneCompressor
from horovod.common.process_sets import ProcessSet
from horovod.jax.primitive import Operation, is_compiling, is_traced, run_now
from horovod.numpy.buffers import as_array
from horovod.numpy.operations import Match


class Leaves:
    """The leaves of a pytree.

    Attributes:
        paths: The path of each leaf, such as `['dense']['bias']`.
        originals: The leaves as they were passed.
        arrays: What to send for each leaf. A random key is sent as its data.
        is_traced: Whether an operation on them would be part of a transformation.
    """

    def __init__(self, tree: Any, compression: Compressor = NoneCompressor) -> None:
        pairs, self._structure = jax.tree_util.tree_flatten_with_path(tree)
        self.paths = [jax.tree_util.keystr(path) for path, _ in pairs]
        self.originals = [leaf for _, leaf in pairs]
        self.is_traced = any(map(is_traced, self.originals)) or is_compiling()
        self._given = list(map(self._to_array, self.paths, self.originals))
        self._compression = compression
        compressed = list(map(compression.compress, self._given))
        self.arrays = [array for array, _ in compressed]
        self._contexts = [context for _, context in compressed]

    def match(self, name: str | None, process_set: ProcessSet) -> Match:
        """Return what pairs an operation on these leaves with one on a tree of the same paths."""
        # The text of the structure itself would not do, since it can have addresses in it.
        labels = [
            f"{path} {leaf.dtype}" if _is_key(leaf) else path
            for path, leaf in zip(self.paths, self.originals)
        ]
        layout = "" if labels == [""] else f"a tree with the leaves {', '.join(labels)}"
        return Match("jax", name, process_set, layout)

    def run(self, operation: Operation) -> list[Any]:
        """Apply an operation to the arrays."""
        return operation(*self.arrays) if self.is_traced else run_now(operation, self.arrays)

    def rebuild(self, results: Sequence[Any]) -> Any:
        """Return a tree of the same structure, with one of `results` for each leaf."""
        leaves = []
        columns = self.originals, self._given, self._contexts, results
        for leaf, given, context, result in zip(*columns):
            value = result
            if not self.is_traced:
                value = np.asarray(result) if _needs_numpy(given) else _beside(leaf, result)
            value = self._compression.decompress(value, context)
            if _is_key(leaf):
                value = jax.random.wrap_key_data(value, impl=jax.random.key_impl(leaf))
            leaves.append(value)
        return jax.tree_util.tree_unflatten(self._structure, leaves)

    def _to_array(self, path: str, leaf: Any) -> Any:
        if _is_key(leaf):
            return jax.random.key_data(leaf)
        if isinstance(leaf, jax.Array):
            return leaf
        if isinstance(leaf, (np.ndarray, np.generic)):
            array = as_array(leaf)
            if not self.is_traced:
                return array
            narrow = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
            if array.dtype.kind in "iu" and (narrow != array).any():
                raise OverflowError(
                    f"The leaf {path} does not fit into {narrow.dtype}; set jax_enable_x64, or "
                    "make the call outside the transformed function"
                )
            return jnp.asarray(narrow)
        if isinstance(leaf, (bool, int, float, complex)):
            return jnp.asarray(leaf)
        raise TypeError(
            f"The leaf {path} is a {type(leaf).__name__}, not an array or a number; use "
            "broadcast_object or allgather_object"
        )


def check_no_keys(tree: Any) -> None:
    """Raise TypeError if a tree that is to be reduced has a random key."""
    if any(map(_is_key, jax.tree_util.tree_leaves(tree))):
        raise TypeError("A random key cannot be reduced; leave it out of the tree")


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _needs_numpy(array: Any) -> bool:
    """Return whether JAX lacks the type of this array, as it does float64 without x64."""
    if isinstance(array, jax.Array):
        return False
    is_number = jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool
    if not is_number or array.dtype.kind == "m" or array.dtype.char in "gG":
        return True
    return not array.dtype.isnative or jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype


def _beside(leaf: Any, result: Any) -> Any:
    """Return `result` on the device to which `leaf` is committed, or else on the default one."""
    if getattr(leaf, "committed", False) and len(leaf.devices()) == 1:
        return jax.device_put(result, *leaf.devices())
    return jnp.asarray(result)
