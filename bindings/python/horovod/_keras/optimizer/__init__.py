"""Makes any Keras optimizer step with the gradients of all ranks.

`wrapping` creates the distributed class, `mixin` reduces the gradients, and `accumulator` sums them
over several passes. `internals` knows the private attributes of each Keras.
"""

from horovod._keras.optimizer.wrapping import distribute

__all__ = ["distribute"]
