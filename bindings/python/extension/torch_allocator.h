// Makes PyTorch's backward pass compute gradients in shared memory.
//
// An operator allocates its own result, and PyTorch has no Python interface to its CPU allocator.
// So this installs one through c10::SetCPUAllocator. It differs from the default only for the sizes
// of large parameters, during backward. horovod.torch.gradients.memory is the other half.
#pragma once

#include "python.h"

namespace hvd::python {

// Returns whether the allocator is installed. It is not if PyTorch has another allocator than its
// default, or one that behaves unexpectedly.
Reference install_torch_allocator(PyObject* arguments);
Reference share_gradients(PyObject* arguments);
Reference is_shared_gradient(PyObject* address);

}  // namespace hvd::python
