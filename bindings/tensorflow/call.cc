#include "call.h"

#include <pthread.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <thread>
#include <utility>

namespace hvd::tf {

hvd_dtype library_type_of(DataType type) {
  static constexpr std::array<std::pair<DataType, hvd_dtype>, 15> kTypes{{{1, HVD_FLOAT32},
                                                                          {2, HVD_FLOAT64},
                                                                          {kInt32, HVD_INT32},
                                                                          {4, HVD_UINT8},
                                                                          {5, HVD_INT16},
                                                                          {6, HVD_INT8},
                                                                          {8, HVD_COMPLEX64},
                                                                          {9, HVD_INT64},
                                                                          {10, HVD_BOOL},
                                                                          {14, HVD_BFLOAT16},
                                                                          {17, HVD_UINT16},
                                                                          {18, HVD_COMPLEX128},
                                                                          {19, HVD_FLOAT16},
                                                                          {22, HVD_UINT32},
                                                                          {23, HVD_UINT64}}};
  for (const auto& [theirs, ours] : kTypes) {
    if (theirs == type) return ours;
  }
  throw Fault(kInvalidArgument, "Tensor type " + std::to_string(type) + " is not supported");
}

Call::Call(Node& node, Context* context, std::function<void()> done)
    : node_(&node), context_(context), done_(std::move(done)), options_(node.options()) {}

void Call::run(Start start, Node& node, Context* context, TF_AsyncOpKernelDoneCallback* done) {
  // The handle points into our caller's stack, so copy the callback in order to use it later.
  auto call =
      std::make_unique<Call>(node, context, *reinterpret_cast<std::function<void()>*>(done));
  std::optional<Fault> fault = fault_of([&] {
    if (!node.is_eager()) Completions::instance();
    if (node.is_on_gpu()) call->gpu_ = node.find_gpu(context);
    check(start(*call));
  });
  if (fault || node.is_eager()) return end(std::move(call), std::move(fault));
  arrive(call.release());
}

void Call::arrive(void* self) {
  auto* call = static_cast<Call*>(self);
  if (--call->awaited_arrivals_ == 0) Completions::instance().add(call);
}

void Call::collect(std::unique_ptr<Call> call) {
  std::optional<Fault> fault = fault_of([&] {
    const hvd_status status = hvd_wait(call->request_, -1);
    check_step(status, call->node_->step().complaint);
    if (status != HVD_ERROR_INVALID_ARGUMENT && status != HVD_ERROR_NOT_INITIALIZED) {
      return check(status);
    }
    throw Fault(kUnknown, "Horovod has been shut down on this rank [Horovod job ended]");
  });
  end(std::move(call), std::move(fault));
}

void Call::end(std::unique_ptr<Call> call, std::optional<Fault> fault) {
  // Wait even after a failure, since TensorFlow will reuse the memory.
  if (call->gpu_ >= 0) {
    std::optional<Fault> on_gpu = fault_of([] { check(hvd_gpu_synchronize()); });
    if (!fault) fault = std::move(on_gpu);
  }
  if (!fault && call->epilogue) fault = fault_of(std::exchange(call->epilogue, nullptr));
  // Ranks may complete the calls of two process sets in different orders, so no call may block this
  // thread.
  if (!fault && call->blocking_epilogue) {
    call->epilogue = std::exchange(call->blocking_epilogue, nullptr);
    fault = fault_of([&] {
      std::thread([own = call.get()] { end(std::unique_ptr<Call>(own), std::nullopt); }).detach();
    });
    if (!fault) return static_cast<void>(call.release());  // NOLINT(bugprone-unused-return-value)
  }
  if (fault) {
    const Fault& cause = call->allocation_fault_ ? *call->allocation_fault_ : *fault;
    api().fail(call->context_, cause.to_status(call->node_->op_type()).get());
  }
  // Release our tensors first, or the next kernel could not reuse them in place.
  const std::function<void()> done = std::move(call->done_);
  call.reset();
  done();
}

Owned<TF_Tensor> Call::input(int index) const {
  const Status status;
  TF_Tensor* tensor = nullptr;
  api().get_input(context_, index, &tensor, status.get());
  status.check();
  return Owned<TF_Tensor>(tensor);
}

hvd_tensor& Call::add(const TF_Tensor* tensor) {
  std::vector<std::int64_t>& shape = shapes_.emplace_back(api().count_dimensions(tensor));
  const auto ndim = static_cast<std::int32_t>(shape.size());
  for (int axis = 0; axis < ndim; ++axis) shape[axis] = api().dimension(tensor, axis);
  return tensors_.emplace_back(
      hvd_tensor{.input = api().data_of(tensor),
                 .shape = shape.data(),
                 .ndim = ndim,
                 .dtype = library_type_of(types_.emplace_back(api().type_of(tensor))),
                 .device_type = gpu_ < 0 ? HVD_DEVICE_CPU : HVD_DEVICE_CUDA,
                 .device_index = std::max(gpu_, 0)});
}

TF_Tensor* Call::keep(Owned<TF_Tensor> tensor) {
  return kept_.emplace_back(std::move(tensor)).get();
}

void* Call::allocate_output(int index, DataType type, std::span<const std::int64_t> shape,
                            std::size_t bytes) const {
  const Status status;
  const Owned<TF_Tensor> output(api().allocate_output(
      context_, index, type, shape.data(), static_cast<int>(shape.size()), bytes, status.get()));
  status.check();
  return api().data_of(output.get());
}

const hvd_options* Call::options() {
  // The tensors name the default stream, which is idle, since TensorFlow's do not block it.
  if (gpu_ >= 0) check(hvd_gpu_await_all_streams(gpu_, nullptr));
  name_ = node_->name_for(context_);
  options_.name = name_.c_str();
  options_.allocate = allocate;
  options_.allocator_context = this;
  if (!node_->is_eager()) {
    options_.flags = HVD_GRAPH_WAITS;
    options_.notify = arrive;
    options_.notify_context = this;
  }
  return &options_;
}

void* Call::allocate(void* self, std::size_t index, const std::int64_t* shape, std::int32_t ndim,
                     std::size_t bytes) {
  auto* call = static_cast<Call*>(self);
  void* result = nullptr;
  std::optional<Fault> fault = fault_of([&] {
    void* memory = call->allocate_output(static_cast<int>(index), call->types_[index],
                                         {shape, static_cast<std::size_t>(ndim)}, bytes);
    // Kernels that TensorFlow has queued since we began may still be using that memory.
    if (call->gpu_ >= 0) {
      void* stream = nullptr;
      check(hvd_gpu_get_stream(call->gpu_, &stream));
      check(hvd_gpu_await_all_streams(call->gpu_, stream));
    }
    result = memory;
  });
  if (fault) call->allocation_fault_ = std::move(fault);
  return result;
}

Completions& Completions::instance() {
  static auto* const completions = new Completions;
  return *completions;
}

Completions::Completions() {
  std::thread([this] { run(); }).detach();
}

void Completions::add(Call* call) noexcept {
  {
    const std::scoped_lock lock(mutex_);
    *end_ = call;
    end_ = &call->next;
  }
  added_.notify_one();
}

void Completions::run() {
  sigset_t all;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_BLOCK, &all, nullptr);
  ::pthread_setname_np(::pthread_self(), "hvd-tensorflow");
  while (true) Call::collect(std::unique_ptr<Call>(take()));
}

Call* Completions::take() {
  std::unique_lock lock(mutex_);
  added_.wait(lock, [this] { return first_ != nullptr; });
  Call* call = first_;
  first_ = call->next;
  if (first_ == nullptr) end_ = &first_;
  return call;
}

}  // namespace hvd::tf
