// One run of a collective's kernel: its tensors, from TensorFlow to the library and back.
//
// TensorFlow does not tell a GPU kernel its stream. So the operation waits for all streams of the
// device, and the call ends only once the GPU has run it.
#pragma once

#include <hvd.h>

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "fault.h"
#include "node.h"

namespace hvd::tf {

// The library's type for one of TensorFlow's. Throws a Fault if there is none.
hvd_dtype library_type_of(DataType type);

class Call {
 public:
  // Adds the tensors, calls the library with options() and request(), and returns its status.
  using Start = hvd_status (*)(Call&);

  // These two always complete the call, either directly or through Completions.
  static void run(Start start, Node& node, Context* context, TF_AsyncOpKernelDoneCallback* done);
  static void collect(std::unique_ptr<Call> call);

  Call(Node& node, Context* context, std::function<void()> done);

  // ---- For Start ----
  Node& node() const { return *node_; }
  const std::string& name() const { return name_; }
  Context* context() const { return context_; }
  Owned<TF_Tensor> input(int index) const;
  // Adds a tensor that the context or keep() holds. The caller sets its output.
  hvd_tensor& add(const TF_Tensor* tensor);
  TF_Tensor* keep(Owned<TF_Tensor> tensor);
  void* allocate_output(int index, DataType type, std::span<const std::int64_t> shape,
                        std::size_t bytes) const;

  const hvd_tensor* tensors() const { return tensors_.data(); }
  std::size_t count() const { return tensors_.size(); }
  // Call it after all outputs that are known have been allocated.
  const hvd_options* options();
  hvd_request* request() { return node_->is_eager() ? nullptr : &request_; }

  // Runs after a success.
  std::function<void()> epilogue;
  // The epilogue may set it, for work that waits for other ranks. It gets a thread of its own.
  std::function<void()> blocking_epilogue;
  // The link in the list of Completions.
  Call* next = nullptr;

 private:
  static void* allocate(void* self, std::size_t index, const std::int64_t* shape, std::int32_t ndim,
                        std::size_t bytes);
  static void arrive(void* self);
  static void end(std::unique_ptr<Call> call, std::optional<Fault> fault);

  Node* node_;
  Context* context_;
  std::function<void()> done_;
  std::string name_;
  std::int32_t gpu_ = -1;
  hvd_options options_;

  std::vector<hvd_tensor> tensors_;
  std::vector<std::vector<std::int64_t>> shapes_;
  std::vector<DataType> types_;
  std::vector<Owned<TF_Tensor>> kept_;
  std::optional<Fault> allocation_fault_;

  hvd_request request_ = 0;
  // The notification may arrive before the request is known. Whichever comes last completes the
  // call.
  std::atomic<int> awaited_arrivals_ = 2;
};

// Completes TensorFlow's asynchronous calls on our own thread, in the order in which the library
// finishes them. That must not happen in the library's notification, since completing a call may
// run further kernels.

class Call;

// Any thread may call it.
class Completions {
 public:
  // Starts the thread at the first call. It lasts as long as the process.
  static Completions& instance();

  // Takes over the call. It neither waits nor allocates.
  void add(Call* call) noexcept;

 private:
  Completions();
  [[noreturn]] void run();
  Call* take();

  std::mutex mutex_;  // Guards the list, and the links in its calls.
  std::condition_variable added_;
  Call* first_ = nullptr;
  Call** end_ = &first_;
};

}  // namespace hvd::tf
