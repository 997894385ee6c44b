// A short way for the allreduce of a plain PyTorch tensor: dense, real, and on the CPU.
//
// It asks the tensor what the package would ask, but leaves no object behind for the garbage
// collector to scan, which with thousands of tensors in flight costs more than all the rest.
// Nothing of PyTorch is compiled in. _native.pyi describes the arguments.
#pragma once

#include "python.h"

namespace hvd::python {

Reference define_plain_tensors(PyObject* arguments);
Reference allreduce_plain(PyObject* arguments);

}  // namespace hvd::python
