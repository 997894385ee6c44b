"""Makes any Keras optimizer step with the gradients of all ranks. It only re-exports."""

from horovod._keras.optimizer.wrapping import distribute

__all__ = ["distribute"]
