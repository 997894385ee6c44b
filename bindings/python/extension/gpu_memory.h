// Gets device memory from a framework that is called through Python.
//
// The library asks on any thread, even on the main one in the middle of a wait, where Python code
// would also run the program's signal handlers. So one thread of Python's serves all requests.
#pragma once

#include "python.h"

#include <hvd.h>

#include <cstdint>
#include <span>

namespace hvd::python {

// Takes a function that allocates, and returns after withdraw_gpu_memory. Requests wait for this
// call.
Reference serve_gpu_memory(PyObject* allocate);
// From now on the library's scratch memory comes from the framework, as results always do.
Reference offer_gpu_memory();
Reference withdraw_gpu_memory();

// For the allocator of an operation on `input`, so without the GIL. Returns the address of a result
// of that type, or null, and leaves the framework's tensor in `tensor`.
void* allocate_gpu_result(const hvd_tensor& input, std::span<const std::int64_t> shape,
                          Reference& tensor);

}  // namespace hvd::python
