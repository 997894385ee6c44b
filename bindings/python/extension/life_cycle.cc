#include "life_cycle.h"

#include <hvd.h>

#include <cstring>
#include <vector>

#include "arguments.h"
#include "errors.h"
#include "operations.h"

namespace hvd::python {
namespace {

// Runs on the thread that called hvd_init. An exception stays set until that call returns.
// PyGILState_Ensure would crash in a daemon thread that outlives the interpreter.
int signal_handler_raised(void* thread) {
  PyEval_RestoreThread(static_cast<PyThreadState*>(thread));
  const bool raised = PyErr_Occurred() != nullptr || PyErr_CheckSignals() != 0;
  PyEval_SaveThread();
  return raised ? 1 : 0;
}

// Python functions that take this rank's bytes. As above, an exception stays set.
struct PythonCommunicator {
  PyThreadState* thread;
  std::size_t size = 0;
  PyObject* broadcast = nullptr;  // Returns the bytes of rank 0.
  PyObject* allgather = nullptr;  // Returns those of all ranks.

  static int call_broadcast(void* context, void* bytes, std::size_t count) {
    const auto& self = *static_cast<PythonCommunicator*>(context);
    return self.call(self.broadcast, bytes, count, bytes, count);
  }
  static int call_allgather(void* context, const void* own, void* all, std::size_t count) {
    const auto& self = *static_cast<PythonCommunicator*>(context);
    return self.call(self.allgather, own, count, all, count * self.size);
  }

  int call(PyObject* function, const void* own, std::size_t count, void* room,
           std::size_t wanted) const {
    PyEval_RestoreThread(thread);
    PyObject* result = PyObject_CallFunction(function, "y#", own, static_cast<Py_ssize_t>(count));
    const bool is_whole =
        result != nullptr && PyBytes_Size(result) == static_cast<Py_ssize_t>(wanted);
    if (is_whole) std::memcpy(room, PyBytes_AsString(result), wanted);
    Py_DecRef(result);
    PyEval_SaveThread();
    return is_whole ? 0 : 1;
  }
};

template <auto Function>
Reference add_set(PyObject* packed_ranks) {
  const auto ranks = unpack<std::int32_t>(packed_ranks);
  hvd_process_set id = 0;
  check(without_gil([&] { return Function(ranks.data(), ranks.size(), &id); }));
  return own(PyLong_FromLong(id));
}

}  // namespace

Reference version() { return own(PyUnicode_FromString(hvd_version())); }

Reference init(PyObject* arguments) {
  hvd_init_options options = HVD_INIT_OPTIONS_INIT;
  PyObject* packed_ranks = nullptr;
  PythonCommunicator functions{.thread = PyThreadState_Get()};
  hvd_communicator communicator{.broadcast = PythonCommunicator::call_broadcast,
                                .context = &functions};
  if (PyArg_ParseTuple(arguments, "sO|iiOO:init", &options.agreement, &packed_ranks,
                       &communicator.rank, &communicator.size, &functions.broadcast,
                       &functions.allgather) == 0) {
    throw PythonError{};
  }
  const auto ranks = unpack<std::int32_t>(packed_ranks);
  options.ranks = ranks.data();
  options.rank_count = ranks.size();
  functions.size = communicator.size;
  if (functions.broadcast != nullptr) options.communicator = &communicator;
  if (functions.allgather != nullptr) options.allgather = PythonCommunicator::call_allgather;
  options.interrupted = signal_handler_raised;
  options.context = PyThreadState_Get();
  const hvd_status status = without_gil([&options] { return hvd_init(&options); });
  if (PyErr_Occurred() != nullptr) throw PythonError{};
  check_init(status);
  return none();
}

Reference shutdown() {
  // List the requests first: by the time we have the GIL back, another thread may have joined the
  // next job.
  const std::vector<hvd_request> requests = Operations::instance().requests();
  check(without_gil(hvd_shutdown));
  Operations::instance().forget(requests);
  return none();
}

Reference abort_job(PyObject* arguments) {
  const char* cause = nullptr;
  if (PyArg_ParseTuple(arguments, "s:abort", &cause) == 0) throw PythonError{};
  check(without_gil([cause] { return hvd_abort(cause); }));
  return none();
}

Reference is_initialized() { return share(hvd_is_initialized() != 0 ? Py_True : Py_False); }

Reference layout() {
  hvd_layout place = HVD_LAYOUT_INIT;
  if (hvd_get_layout(&place) != HVD_OK) raise(PyExc_ValueError, hvd_last_error());
  return own(Py_BuildValue("(iiiiiii)", place.rank, place.size, place.local_rank, place.local_size,
                           place.cross_rank, place.cross_size, place.is_homogeneous));
}

Reference host_updates() {
  std::int32_t changes = 0;
  check(hvd_get_host_updates(&changes));
  return own(PyLong_FromLong(changes));
}

Reference report_state(PyObject* arguments) {
  int event = 0;
  if (PyArg_ParseTuple(arguments, "i:report_state", &event) == 0) throw PythonError{};
  check(hvd_report_state(event));
  return none();
}

Reference report_step(PyObject* optimizer) {
  check(hvd_report_step(reinterpret_cast<std::uintptr_t>(optimizer)));
  return none();
}

Reference warn_once(PyObject* arguments) {
  const char* topic = nullptr;
  const char* text = nullptr;
  if (PyArg_ParseTuple(arguments, "ss:warn_once", &topic, &text) == 0) throw PythonError{};
  check(without_gil([&] { return hvd_warn_once(topic, text); }));
  return none();
}

Reference add_process_set(PyObject* packed_ranks) {
  return add_set<hvd_add_process_set>(packed_ranks);
}

Reference add_process_set_among(PyObject* packed_ranks) {
  return add_set<hvd_add_process_set_among>(packed_ranks);
}

Reference remove_process_set(PyObject* arguments) {
  hvd_process_set id = 0;
  if (PyArg_ParseTuple(arguments, "i:remove_process_set", &id) == 0) throw PythonError{};
  check(without_gil([id] { return hvd_remove_process_set(id); }));
  return none();
}

Reference start_timeline(PyObject* arguments) {
  const char* path = nullptr;
  int marks_cycles = 0;
  if (PyArg_ParseTuple(arguments, "yp:start_timeline", &path, &marks_cycles) == 0)
    throw PythonError{};
  check(without_gil([&] { return hvd_start_timeline(path, marks_cycles); }));
  return none();
}

Reference stop_timeline() {
  check(without_gil(hvd_stop_timeline));
  return none();
}

}  // namespace hvd::python
