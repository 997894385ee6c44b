#include "errors.h"

namespace hvd::python {

void raise(PyObject* type, const char* message, const char* prefix) {
  // Unlike PyErr_SetString, this survives a message that is not UTF-8.
  PyErr_Format(type, "%s%s", prefix, message);
  throw PythonError{};
}

void raise_internal_error(const char* message) {
  // Copied first: an import may run Python code that calls the library, which ends its message.
  const Reference text = own(PyUnicode_FromFormat("%s", message));
  const Reference module = own(PyImport_ImportModule("horovod.common.exceptions"));
  const Reference type = own(PyObject_GetAttrString(module.get(), "HorovodInternalError"));
  PyErr_SetObject(type.get(), text.get());
  throw PythonError{};
}

void check(hvd_status status) {
  if (status == HVD_OK) return;
  if (status == HVD_ERROR_INVALID_ARGUMENT) raise(PyExc_ValueError, hvd_last_error());
  raise_internal_error(hvd_last_error());
}

}  // namespace hvd::python
