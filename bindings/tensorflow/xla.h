// The allreduce that compiled functions call, as a custom call of XLA for the CPU and for CUDA.
//
// Its operands and results are the tensors, flattened, and then a token that keeps calls in order.
// horovod/tensorflow/xla.py writes its configuration, with blanks between:
//   set op prescale postscale count, then for each tensor: type ndim extents..., then the name
#pragma once

namespace hvd::tf {

// False if this TensorFlow has no registry of such calls.
bool register_custom_calls();

}  // namespace hvd::tf
