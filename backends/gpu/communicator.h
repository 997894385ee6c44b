// One NCCL communicator, with waits that a failure of the job can interrupt.
//
// It is a blocking communicator, since non-blocking ones are faulty from NCCL 2.14 to 2.25. But
// once a peer has died, a blocking call may never return, even after an abort. That applies to the
// set-up, and to any launch for which NCCL must connect first. So a helper thread makes these
// calls, and can be abandoned.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backends/first_error.h"
#include "backends/gpu/gpu.h"
#include "backends/gpu/nccl_api.h"

namespace hvd {

struct NcclCall {
  enum class Kind : std::uint8_t {
    kAllreduce,
    kReduce,
    kReducescatter,
    kAllgather,
    kBroadcast,
    kSend,
    kReceive,
  };

  Kind kind = Kind::kAllreduce;
  const std::byte* input = nullptr;
  std::byte* output = nullptr;
  std::size_t count = 0;
  nccl::Type type = nccl::Type::kUint8;
  nccl::Op op = nccl::Op::kSum;
  int peer = 0;  // The root, for a broadcast or reduce.
};

// Only one thread at a time may launch, but any may call the other methods. Errors include NCCL's
// own text.
class Communicator {
 public:
  // Blocks until all members have connected, or until `failure` is raised. `failure` must outlive
  // it.
  Communicator(const nccl::Api& api, const Gpu& gpu, const nccl::UniqueId& id, int rank, int size,
               const FirstError& failure);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator();

  static nccl::UniqueId make_id(const nccl::Api& api, const Gpu& gpu);

  int rank() const { return rank_; }
  int size() const { return size_; }

  // Queues the calls on `stream`, as one group.
  void launch(std::vector<NcclCall> calls, cuda::Stream stream);
  std::optional<std::string> find_async_error();

  // These two return a task that may block for ever, and that no longer needs this object. Aborting
  // stops running kernels. Destroying is for when they have finished.
  std::function<void()> prepare_abort();
  std::function<void()> prepare_destroy();

 private:
  struct State;
  using Job = std::function<nccl::Result(nccl::Comm& comm)>;

  void run(Job job, const char* action, std::chrono::milliseconds wait_after_failure);
  void stop_thread();

  const int rank_;
  const int size_;
  const FirstError* const failure_;
  const std::shared_ptr<State> state_;
};

}  // namespace hvd
