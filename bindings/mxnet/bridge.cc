// What horovod.mxnet calls through ctypes. engine.py has the same declarations.
#include <hvd.h>

#include <span>
#include <utility>

#include "dispatcher.h"
#include "mxnet_abi.h"

namespace hvd::mxnet {

struct Tensor {
  void* input_array;  // MXNet's handles.
  void* output_array;
  const void* input;
  void* output;
  const std::int64_t* shape;
  std::int32_t ndim;
  hvd_dtype dtype;
};

struct Call {
  Kind kind;
  const char* scope;
  const char* name;
  hvd_process_set process_set;
  std::int32_t priority;
  std::int32_t root;
  hvd_reduce_op op;
  double prescale;
  double postscale;
};

namespace {

Operation describe(const Call& call, std::span<const Tensor> tensors) {
  Operation operation{.kind = call.kind, .scope = call.scope, .name = call.name, .root = call.root};
  operation.options.process_set = call.process_set;
  operation.options.op = call.op;
  operation.options.prescale = call.prescale;
  operation.options.postscale = call.postscale;
  std::vector<std::int64_t>& dimensions = operation.dimensions;
  for (const Tensor& each : tensors) {
    dimensions.insert(dimensions.end(), each.shape, each.shape + each.ndim);
  }
  for (const std::int64_t* shape = dimensions.data(); const Tensor& each : tensors) {
    operation.tensors.push_back({each.input, each.output, shape, each.ndim, each.dtype});
    shape += each.ndim;
  }
  return operation;
}

}  // namespace

// Returns the result of `push`. No other operation may ever reallocate the arrays' data.
extern "C" HVD_API int hvd_mxnet_push(PushAsync push, const Call* call, const Tensor* tensors,
                                      std::size_t count) noexcept {
  std::vector<void*> read;
  std::vector<void*> written;
  for (const Tensor& each : std::span(tensors, count)) {
    if (each.input_array != each.output_array) read.push_back(each.input_array);
    written.push_back(each.output_array);
  }
  const auto start = [](void* /*run_context*/, void* completion, void* operation) {
    Dispatcher::instance().start(static_cast<Operation*>(operation),
                                 *static_cast<Completion*>(completion));
  };
  const auto dispose = [](void* operation) {
    Dispatcher::instance().dispose(static_cast<Operation*>(operation));
  };
  return push(start, Dispatcher::instance().add(describe(*call, {tensors, count})), dispose, &kCpu,
              read.data(), static_cast<int>(read.size()), written.data(),
              static_cast<int>(written.size()), &kCpuPrioritized, call->priority, "horovod", false);
}

extern "C" HVD_API int hvd_mxnet_await_idle(int milliseconds) noexcept {
  return Dispatcher::instance().await_idle(std::chrono::milliseconds(milliseconds)) ? 1 : 0;
}

}  // namespace hvd::mxnet
