// Turns the library's statuses into the exception classes that Horovod's users catch.
#pragma once

#include "python.h"

#include <hvd.h>

namespace hvd::python {

// Sets a Python exception that reads `prefix` and then `message`, and throws PythonError.
[[noreturn]] void raise(PyObject* type, const char* message, const char* prefix = "");

// Raises HorovodInternalError, or its subclass for a status that no retry can mend.
[[noreturn]] void raise_internal_error(hvd_status status, const char* message);

// Unless `status` is HVD_OK, raises ValueError for a bad argument and HorovodInternalError for
// everything else, with the library's message.
void check(hvd_status status);

// The same for hvd_init, whose errors are ValueErrors, unless this worker has been removed.
void check_init(hvd_status status);

}  // namespace hvd::python
