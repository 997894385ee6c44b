// One NCCL communicator, with waits that a failure of the job can end.
//
// From NCCL 2.14 on it is non-blocking, as NVIDIA advises for that. An older one is made on a
// thread that can be left behind, and is aborted under a call that is stuck in it.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <optional>
#include <string>

#include "backends/first_error.h"
#include "backends/gpu/gpu.h"
#include "backends/gpu/nccl_api.h"

namespace hvd {

// One thread at a time launches. Any may call the rest. NCCL's errors are thrown with its own text.
class Communicator {
 public:
  // Makes NCCL calls with these two arguments, and returns the first result that is an error.
  using Calls = std::function<nccl::Result(nccl::Comm comm, cuda::Stream stream)>;

  // Blocks until all members have come, or until `failure` is raised, which must outlive it.
  Communicator(const nccl::Api& api, Gpu& gpu, const nccl::UniqueId& id, int rank, int size,
               const FirstError& failure);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator() { abort(); }

  static nccl::UniqueId make_id(const nccl::Api& api, const Gpu& gpu);
  static bool is_error(nccl::Result result);

  const nccl::Api& api() const { return api_; }
  Gpu& gpu() const { return *gpu_; }
  int rank() const { return rank_; }
  int size() const { return size_; }

  // Queues the calls on the GPU's stream, as one group.
  void launch(const Calls& calls);
  std::optional<std::string> find_async_error();
  // Ends its kernels, wherever they are.
  void abort();
  // For when its work is done. The task may wait for other members, and needs this object no more.
  std::function<void()> retire();

 private:
  void await_readiness(const char* action);
  [[noreturn]] void fail(nccl::Result result, const char* action) const;

  const nccl::Api api_;
  Gpu* const gpu_;
  const int rank_;
  const int size_;
  const FirstError* const failure_;
  const bool is_blocking_;
  std::mutex mutex_;  // Held during each call.
  std::atomic<nccl::Comm> comm_ = nullptr;
};

}  // namespace hvd
