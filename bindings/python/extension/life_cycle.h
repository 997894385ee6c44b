// The module's functions for init, shutdown, the layout, process sets and the timeline.
#pragma once

#include "python.h"

namespace hvd::python {

Reference version();
Reference init(PyObject* arguments);
Reference shutdown();
Reference abort_job(PyObject* arguments);
Reference is_initialized();
Reference layout();

Reference host_updates();
Reference report_state(PyObject* arguments);
Reference report_step(PyObject* optimizer);
Reference warn_once(PyObject* arguments);

Reference add_process_set(PyObject* packed_ranks);
Reference add_process_set_among(PyObject* packed_ranks);
Reference remove_process_set(PyObject* arguments);
Reference start_timeline(PyObject* arguments);
Reference stop_timeline();

}  // namespace hvd::python
