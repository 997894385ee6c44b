// Turns the library's statuses into the exception classes that Horovod's users catch.
#pragma once

#include "python.h"

#include <hvd.h>

namespace hvd::python {

// Sets a Python exception that reads `prefix` and then `message`, and throws PythonError.
[[noreturn]] void raise(PyObject* type, const char* message, const char* prefix = "");

// Raises HorovodInternalError.
[[noreturn]] void raise_internal_error(const char* message);

// Unless `status` is HVD_OK, raises ValueError for a bad argument and HorovodInternalError for
// everything else, with the library's message.
void check(hvd_status status);

}  // namespace hvd::python
