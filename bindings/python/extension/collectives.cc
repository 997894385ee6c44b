#include "collectives.h"

#include "arguments.h"
#include "errors.h"
#include "operations.h"

#include <span>

namespace hvd::python {
namespace {

// The arguments that every collective begins with.
struct Call {
  PyObject* buffers = nullptr;
  PyObject* finish = Py_None;
  hvd_options options = HVD_OPTIONS_INIT;
};

template <typename... Extra>
void parse(PyObject* arguments, const char* format, Call& call, Extra*... extra) {
  if (PyArg_ParseTuple(arguments, format, &call.buffers, &call.finish, &call.options.scope,
                       &call.options.name, extra...) == 0) {
    throw PythonError{};
  }
}

// Starts an operation with `submit(tensors, request)`. Returns its handle if the call has a
// `finish`, and else waits for its results.
template <typename Submit>
Reference run(Call& call, Submit submit) {
  const bool blocking = call.finish == Py_None;
  if (blocking) call.options.flags |= HVD_WAIT_FOLLOWS;
  const Tensors tensors(call.buffers);

  Operations& operations = Operations::instance();
  const hvd_request request = operations.start([&](Operation& operation) {
    operation.buffers = share(call.buffers);
    if (!blocking) operation.finish = share(call.finish);
    if (call.options.allocate != nullptr) {
      call.options.allocator_context = &operation;
      for (const hvd_tensor& tensor : tensors.all()) {
        operation.results.push_back(std::make_unique<Result>(tensor.dtype));
      }
    }
    hvd_request started = 0;
    check(submit(tensors.all(), &started));
    return started;
  });
  return blocking ? operations.wait(request) : own(PyLong_FromUnsignedLongLong(request));
}

// An integer out of range becomes a request that no operation has.
hvd_request to_request(PyObject* handle) {
  int overflow = 0;
  const long long value = PyLong_AsLongLongAndOverflow(handle, &overflow);
  if (value == -1 && PyErr_Occurred() != nullptr) throw PythonError{};
  return value < 0 ? 0 : value;
}

}  // namespace

Reference allreduce(PyObject* arguments) {
  Call call;
  parse(arguments, "OOszidd:allreduce", call, &call.options.op, &call.options.prescale,
        &call.options.postscale);
  return run(call, [&](std::span<const hvd_tensor> tensors, hvd_request* request) {
    return hvd_allreduce(tensors.data(), tensors.size(), &call.options, request);
  });
}

Reference allgather(PyObject* arguments) {
  Call call;
  parse(arguments, "OOsz:allgather", call);
  call.options.allocate = Operation::allocate;
  return run(call, [&](std::span<const hvd_tensor> tensors, hvd_request* request) {
    return hvd_allgather(tensors.data(), tensors.size(), &call.options, request);
  });
}

Reference broadcast(PyObject* arguments) {
  Call call;
  int root = 0;
  parse(arguments, "OOszi:broadcast", call, &root);
  return run(call, [&](std::span<const hvd_tensor> tensors, hvd_request* request) {
    return hvd_broadcast(tensors.data(), tensors.size(), root, &call.options, request);
  });
}

Reference barrier(PyObject* arguments) {
  Call call;
  parse(arguments, "OOsz:barrier", call);
  return run(call, [&](std::span<const hvd_tensor> /*none*/, hvd_request* request) {
    return hvd_barrier(&call.options, request);
  });
}

Reference poll(PyObject* handle) {
  return share(Operations::instance().is_finished(to_request(handle)) ? Py_True : Py_False);
}

Reference wait(PyObject* handle) { return Operations::instance().wait(to_request(handle)); }

Reference release(PyObject* handle) {
  Operations::instance().release(to_request(handle));
  return none();
}

}  // namespace hvd::python
