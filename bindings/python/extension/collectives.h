// The module's functions that start and finish operations. _native.pyi describes their arguments.
#pragma once

#include "python.h"

namespace hvd::python {

Reference allreduce(PyObject* arguments);
Reference allgather(PyObject* arguments);
Reference allgather_into(PyObject* arguments);
Reference broadcast(PyObject* arguments);
Reference alltoall(PyObject* arguments);
Reference reducescatter(PyObject* arguments);
Reference barrier(PyObject* arguments);
Reference join(PyObject* arguments);
Reference send(PyObject* arguments);
Reference recv(PyObject* arguments);
Reference recv_any(PyObject* arguments);

Reference poll(PyObject* handle);
Reference wait(PyObject* handle);
Reference wait_on_stream(PyObject* handle);
Reference wait_for(PyObject* arguments);
Reference find_missing_ranks(PyObject* arguments);
Reference collect(PyObject* handle);
Reference release(PyObject* handle);
Reference on_demand(PyObject* function);

}  // namespace hvd::python
