// A checksum of memory that is as fast as reading it. It shows whether a gradient has been edited.
#pragma once

#include "python.h"

namespace hvd::python {

Reference checksum(PyObject* arguments);

}  // namespace hvd::python
