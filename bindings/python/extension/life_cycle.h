// The module's functions that join, describe and leave the job.
#pragma once

#include "python.h"

namespace hvd::python {

Reference version();
Reference init(PyObject* arguments);
Reference shutdown();
Reference is_initialized();
Reference layout();

}  // namespace hvd::python
