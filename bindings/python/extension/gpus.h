// The module's functions for GPUs. _native.pyi describes their arguments.
#pragma once

#include "python.h"

namespace hvd::python {

Reference gpu_stream(PyObject* arguments);
Reference gpu_synchronize();
Reference move_gpu_result(PyObject* arguments);
Reference add_nccl_folder(PyObject* arguments);
Reference nccl_version();

}  // namespace hvd::python
