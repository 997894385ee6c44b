#include "errors.h"

namespace hvd::python {
namespace {

// Returns an instance of a class of horovod.common.exceptions.
Reference make_error(const char* class_name, const char* message, const char* prefix = "") {
  // Copy the message first: the import may run Python code that calls the library, which
  // invalidates it.
  const Reference text = own(PyUnicode_FromFormat("%s%s", prefix, message));
  const Reference module = own(PyImport_ImportModule("horovod.common.exceptions"));
  return own(PyObject_CallMethod(module.get(), class_name, "O", text.get()));
}

[[noreturn]] void raise(const Reference& error) {
  const Reference type = own(PyObject_Type(error.get()));
  PyErr_SetObject(type.get(), error.get());
  throw PythonError{};
}

}  // namespace

void raise(PyObject* type, const char* message, const char* prefix) {
  // Unlike PyErr_SetString, this survives a message that is not UTF-8.
  PyErr_Format(type, "%s%s", prefix, message);
  throw PythonError{};
}

void raise_internal_error(hvd_status status, const char* message) {
  if (status == HVD_ERROR_MISMATCH || status == HVD_ERROR_NOT_INITIALIZED) {
    raise(make_error("PermanentHorovodInternalError", message));
  }
  const Reference error = make_error("HorovodInternalError", message);
  if (status == HVD_ERROR_JOB_FAILED &&
      PyObject_SetAttrString(error.get(), "job_has_failed", Py_True) != 0) {
    throw PythonError{};
  }
  raise(error);
}

void check(hvd_status status) {
  if (status == HVD_OK) return;
  if (status == HVD_ERROR_INVALID_ARGUMENT) raise(PyExc_ValueError, hvd_last_error());
  raise_internal_error(status, hvd_last_error());
}

void check_init(hvd_status status) {
  constexpr const char* kPrefix = "Horovod initialization failed: ";
  if (status == HVD_OK) return;
  if (status == HVD_ERROR_REMOVED) raise(make_error("RemovedFromJob", hvd_last_error()));
  if (status == HVD_ERROR_JOB_FAILED || status == HVD_ERROR_SHUT_DOWN) {
    raise(make_error("StartupHorovodInternalError", hvd_last_error(), kPrefix));
  }
  raise(PyExc_ValueError, hvd_last_error(), kPrefix);
}

}  // namespace hvd::python
