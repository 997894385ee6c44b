#include "gpus.h"

#include "errors.h"

#include <hvd.h>

namespace hvd::python {

Reference gpu_synchronize() {
  check(without_gil(hvd_gpu_synchronize));
  return none();
}

Reference add_nccl_folder(PyObject* arguments) {
  const char* folder = nullptr;
  if (PyArg_ParseTuple(arguments, "y:add_nccl_folder", &folder) == 0) throw PythonError{};
  check(without_gil([folder] { return hvd_add_nccl_folder(folder); }));
  return none();
}

Reference nccl_version() { return own(PyLong_FromLong(without_gil(hvd_nccl_version))); }

}  // namespace hvd::python
