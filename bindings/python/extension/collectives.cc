#include "collectives.h"

#include <algorithm>
#include <chrono>
#include <new>
#include <span>
#include <vector>

#include "arguments.h"
#include "errors.h"
#include "operations.h"

namespace hvd::python {
namespace {

using TensorList = std::span<const hvd_tensor>;

// Returns null unless there is exactly one tensor. The library rejects null.
const hvd_tensor* only(TensorList tensors) {
  return tensors.size() == 1 ? tensors.data() : nullptr;
}

// The arguments that every collective begins with.
struct Call {
  PyObject* buffers = nullptr;
  PyObject* finish = Py_None;
  hvd_options options = HVD_OPTIONS_INIT;
};

template <typename... Extra>
void parse(PyObject* arguments, const char* format, Call& call, Extra*... extra) {
  if (PyArg_ParseTuple(arguments, format, &call.buffers, &call.finish, &call.options.scope,
                       &call.options.name, &call.options.process_set, extra...) == 0) {
    throw PythonError{};
  }
}

// Starts an operation with `submit(tensors, request, operation)`. Returns its handle if the call
// has a `finish`, and else waits for its results.
template <typename Submit>
Reference run(Call& call, Submit submit) {
  const bool blocking = call.finish == Py_None;
  if (blocking) call.options.flags |= HVD_WAIT_FOLLOWS;
  const Tensors tensors(call.buffers);

  Operations& operations = Operations::instance();
  const hvd_request request = operations.start([&](Operation& operation) {
    operation.buffers = share(call.buffers);
    operation.is_on_gpu = !tensors.all().empty() && tensors.all()[0].device_type == HVD_DEVICE_CUDA;
    operation.has_handle = !blocking;
    if (!blocking) operation.finish = share(call.finish);
    if (call.options.allocate != nullptr) {
      call.options.allocator_context = &operation;
      for (const hvd_tensor& tensor : tensors.all()) {
        operation.results.push_back(std::make_unique<Result>(tensor));
      }
    }
    hvd_request started = 0;
    check(submit(tensors.all(), &started, operation));
    return started;
  });
  return blocking ? operations.wait(request) : own(PyLong_FromUnsignedLongLong(request));
}

// An integer that is out of range maps to a request that does not exist.
hvd_request to_request(PyObject* handle) {
  int overflow = 0;
  const long long value = PyLong_AsLongLongAndOverflow(handle, &overflow);
  if (value == -1 && PyErr_Occurred() != nullptr) throw PythonError{};
  return value < 0 ? 0 : value;
}

// Adds a result of `count` integers, for the library to fill in.
template <typename Integer>
Integer* add_result(Operation& operation, std::int64_t count) {
  auto& result = operation.results.emplace_back(
      std::make_unique<Result>(sizeof(Integer) == sizeof(std::int64_t) ? HVD_INT64 : HVD_INT32));
  void* memory = result->allocate({&count, 1}, count * sizeof(Integer));
  if (memory == nullptr) throw std::bad_alloc();
  return static_cast<Integer*>(memory);
}

template <auto Function>
Reference reduce(PyObject* arguments) {
  Call call;
  int is_on_demand = 0;
  parse(arguments, "OOsziidd|p:reduce", call, &call.options.op, &call.options.prescale,
        &call.options.postscale, &is_on_demand);
  if (is_on_demand != 0) call.options.flags |= HVD_ON_DEMAND;
  return run(call, [&](TensorList tensors, hvd_request* request, Operation& /*operation*/) {
    return Function(tensors.data(), tensors.size(), &call.options, request);
  });
}

template <auto Function>
Reference pass_between_two(PyObject* arguments) {
  Call call;
  int peer = 0;
  parse(arguments, "OOszii:send or recv", call, &peer);
  return run(call, [&](TensorList tensors, hvd_request* request, Operation& /*operation*/) {
    return Function(only(tensors), peer, &call.options, request);
  });
}

}  // namespace

Reference allreduce(PyObject* arguments) { return reduce<hvd_allreduce>(arguments); }

Reference reducescatter(PyObject* arguments) { return reduce<hvd_reducescatter>(arguments); }

Reference allgather(PyObject* arguments) {
  Call call;
  parse(arguments, "OOszi:allgather", call);
  call.options.allocate = Operation::allocate;
  return run(call, [&](TensorList tensors, hvd_request* request, Operation& /*operation*/) {
    return hvd_allgather(tensors.data(), tensors.size(), &call.options, request);
  });
}

Reference allgather_into(PyObject* arguments) {
  Call call;
  PyObject* packed_sizes = nullptr;
  parse(arguments, "OOsziO:allgather_into", call, &packed_sizes);
  const auto sizes = unpack<std::int64_t>(packed_sizes);
  return run(call, [&](TensorList tensors, hvd_request* request, Operation& operation) {
    if (sizes.size() != tensors.size()) raise(PyExc_ValueError, "each output needs its size");
    for (std::size_t i = 0; i < sizes.size(); ++i) {
      operation.rooms.emplace_back(static_cast<std::byte*>(tensors[i].output), sizes[i]);
    }
    call.options.allocate = Operation::find_room;
    call.options.allocator_context = &operation;
    return hvd_allgather(tensors.data(), tensors.size(), &call.options, request);
  });
}

Reference broadcast(PyObject* arguments) {
  Call call;
  int root = 0;
  parse(arguments, "OOszii:broadcast", call, &root);
  return run(call, [&](TensorList tensors, hvd_request* request, Operation& /*operation*/) {
    return hvd_broadcast(tensors.data(), tensors.size(), root, &call.options, request);
  });
}

Reference alltoall(PyObject* arguments) {
  Call call;
  int members = 0;
  PyObject* packed_splits = nullptr;
  parse(arguments, "OOsziiO:alltoall", call, &members, &packed_splits);
  const auto splits =
      packed_splits == Py_None ? std::vector<std::int64_t>() : unpack<std::int64_t>(packed_splits);
  call.options.allocate = Operation::allocate;
  return run(call, [&](TensorList tensors, hvd_request* request, Operation& operation) {
    return hvd_alltoall(only(tensors), splits.empty() ? nullptr : splits.data(),
                        add_result<std::int64_t>(operation, members), &call.options, request);
  });
}

Reference barrier(PyObject* arguments) {
  Call call;
  parse(arguments, "OOszi:barrier", call);
  return run(call, [&](TensorList /*none*/, hvd_request* request, Operation& /*operation*/) {
    return hvd_barrier(&call.options, request);
  });
}

Reference join(PyObject* arguments) {
  Call call;
  parse(arguments, "OOszi:join", call);
  return run(call, [&](TensorList /*none*/, hvd_request* request, Operation& operation) {
    return hvd_join(add_result<std::int32_t>(operation, 1), &call.options, request);
  });
}

Reference send(PyObject* arguments) { return pass_between_two<hvd_send>(arguments); }

Reference recv(PyObject* arguments) { return pass_between_two<hvd_recv>(arguments); }

Reference recv_any(PyObject* arguments) {
  Call call;
  parse(arguments, "OOszi:recv_any", call);
  return run(call, [&](TensorList tensors, hvd_request* request, Operation& operation) {
    return hvd_recv_any(only(tensors), add_result<std::int32_t>(operation, 1), &call.options,
                        request);
  });
}

Reference poll(PyObject* handle) {
  return share(Operations::instance().is_finished(to_request(handle)) ? Py_True : Py_False);
}

Reference wait(PyObject* handle) { return Operations::instance().wait(to_request(handle)); }

Reference wait_on_stream(PyObject* handle) {
  Operations::instance().wait_on_stream(to_request(handle));
  return none();
}

Reference wait_for(PyObject* arguments) {
  PyObject* handle = nullptr;
  double seconds = 0;
  if (PyArg_ParseTuple(arguments, "Od:wait_for", &handle, &seconds) == 0) throw PythonError{};
  const auto deadline = Clock::now() + std::chrono::duration<double>(seconds);
  return share(Operations::instance().wait_until(to_request(handle), deadline) ? Py_True
                                                                               : Py_False);
}

Reference find_missing_ranks(PyObject* arguments) {
  PyObject* handle = nullptr;
  int members = 0;
  if (PyArg_ParseTuple(arguments, "Oi:find_missing_ranks", &handle, &members) == 0)
    throw PythonError{};
  const hvd_request request = to_request(handle);
  std::vector<std::int32_t> ranks(members);
  std::size_t count = 0;
  check(without_gil(
      [&] { return hvd_find_missing_ranks(request, ranks.data(), ranks.size(), &count); }));
  const auto bytes = std::min(count, ranks.size()) * sizeof(std::int32_t);
  return own(PyBytes_FromStringAndSize(reinterpret_cast<const char*>(ranks.data()),
                                       static_cast<Py_ssize_t>(bytes)));
}

Reference collect(PyObject* handle) { return Operations::instance().collect(to_request(handle)); }

Reference on_demand(PyObject* function) {
  Operations::instance().on_demand(share(function));
  return none();
}

Reference release(PyObject* handle) {
  Operations::instance().release(to_request(handle));
  return none();
}

}  // namespace hvd::python
