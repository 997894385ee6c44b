// The module's functions for GPUs. _native.pyi describes their arguments.
#pragma once

#include "python.h"

namespace hvd::python {

Reference gpu_synchronize();
Reference add_nccl_folder(PyObject* arguments);
Reference nccl_version();

}  // namespace hvd::python
