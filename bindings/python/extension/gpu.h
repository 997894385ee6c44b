// The module's functions for GPUs. _native.pyi describes their arguments.
#pragma once

#include <hvd.h>

#include <cstdint>
#include <span>

#include "python.h"

namespace hvd::python {

Reference gpu_synchronize();
Reference add_nccl_folder(PyObject* arguments);
Reference nccl_version();

// Allocates device memory from a framework by calling Python.
//
// The library may allocate on any thread, even on the main one during a wait, where Python code
// would also run the program's signal handlers. So one dedicated Python thread serves all requests.

// Serves requests with the function `allocate`, until withdraw_gpu_memory(). Requests block until
// it is called.
Reference serve_gpu_memory(PyObject* allocate);
// From now on the library's scratch memory comes from the framework, as results always do.
Reference offer_gpu_memory();
Reference withdraw_gpu_memory();

// Allocates a result like `input` from an operation's allocator, which does not hold the GIL.
// Returns its address, or null, and stores the framework's tensor in `tensor`.
void* allocate_gpu_result(const hvd_tensor& input, std::span<const std::int64_t> shape,
                          Reference& tensor);

}  // namespace hvd::python
