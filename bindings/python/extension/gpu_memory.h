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

// Takes (allocate, release), and returns after withdraw_gpu_memory. Requests wait for this call.
Reference serve_gpu_memory(PyObject* arguments);
// From now on the library's scratch memory comes from the framework, as results always do.
Reference offer_gpu_memory();
Reference withdraw_gpu_memory();

// For use after all that `stream` holds now. Returns its address, or null, and leaves the
// framework's tensor in `tensor`. The caller must not hold the GIL.
void* allocate_on_gpu(std::int32_t device, void* stream, std::span<const std::int64_t> shape,
                      hvd_dtype dtype, Reference& tensor);

}  // namespace hvd::python
