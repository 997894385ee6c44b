// A fast path for the allreduce of a plain PyTorch tensor: dense, real, and on the CPU.
//
// It reads the same attributes as the Python code would, but creates no objects for the garbage
// collector to scan. With thousands of tensors in flight, that scan costs more than all the rest.
// Nothing of PyTorch is compiled in. _native.pyi describes the arguments.
#pragma once

#include "python.h"

#include <span>

namespace hvd::python {

Reference define_plain_tensors(PyObject* arguments);
Reference allreduce_plain_group(PyObject* arguments);
Reference allreduce_plain(std::span<PyObject* const> arguments);

}  // namespace hvd::python
