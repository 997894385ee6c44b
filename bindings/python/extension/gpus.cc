#include "gpus.h"

#include "arguments.h"
#include "errors.h"
#include "result.h"

#include <hvd.h>

namespace hvd::python {

Reference gpu_stream(PyObject* arguments) {
  int device = 0;
  if (PyArg_ParseTuple(arguments, "i:gpu_stream", &device) == 0) throw PythonError{};
  void* stream = nullptr;
  check(without_gil([&] { return hvd_gpu_get_stream(device, &stream); }));
  return own(PyLong_FromVoidPtr(stream));
}

Reference gpu_synchronize() {
  check(without_gil(hvd_gpu_synchronize));
  return none();
}

Reference move_gpu_result(PyObject* arguments) {
  PyObject* capsule = nullptr;
  PyObject* to = nullptr;
  PyObject* stream = nullptr;
  if (PyArg_ParseTuple(arguments, "OOO:move_gpu_result", &capsule, &to, &stream) == 0) {
    throw PythonError{};
  }
  Result::move_on_gpu(capsule, to_address(to), to_address(stream));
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
