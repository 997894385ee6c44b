// One NCCL communicator, with waits that a failure of the job can interrupt.
//
// It is a blocking communicator, since non-blocking ones are faulty from NCCL 2.14 to 2.25. But
// once a peer has died, a blocking call may never return, even after an abort. That applies to the
// set-up, and to any launch for which NCCL must connect first. So a helper thread makes these
// calls, and can be abandoned.
#pragma once

#include <condition_variable>
#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "backends/gpu/gpu.h"
#include "backends/gpu/nccl_api.h"
#include "backends/interface/first_error.h"
#include "common/deadline.h"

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

// All NCCL communicators of one rank. It polls them for errors, and aborts them if the job fails.
// Any thread may call it.
class Communicators {
 public:
  // An aborted kernel sends garbage, with which its peers' kernels may finish as if all were well.
  // So we abort only this long after a failure, when the peers have been told about it.
  static constexpr std::chrono::milliseconds kAbortDelay{250};

  // Called with NCCL's asynchronous errors, on the watcher thread. The root cause comes back
  // through abort().
  using Report = std::function<void(const std::string& cause)>;

  // `root_cause_wait` is how long to wait for a better explanation of such an error.
  Communicators(Report report, std::chrono::seconds root_cause_wait);
  Communicators(const Communicators&) = delete;
  Communicators& operator=(const Communicators&) = delete;
  ~Communicators();

  // Blocks until all members have connected. `owner` is any number, to be passed to close().
  std::shared_ptr<Communicator> connect(int owner, const nccl::Api& api, const Gpu& gpu,
                                        const nccl::UniqueId& id, int rank, int size);

  // Never waits. Every kernel and every set-up then ends, and later ones fail.
  void abort(const Error& cause);
  bool is_aborted() const { return failure_.is_raised(); }
  void throw_if_aborted() const { failure_.throw_if_raised(); }

  // Closes the communicators of one owner, or all of them. Their work must have finished.
  void close(std::optional<int> owner);

 private:
  using Lock = std::unique_lock<std::mutex>;
  using List = std::vector<std::shared_ptr<Communicator>>;

  void abort_locked(const Error& cause);
  void end(const List& communicators, bool aborts);
  void watch();
  void explain(Lock& lock, const std::string& error);
  List take(std::optional<int> owner);

  const Report report_;
  const std::chrono::seconds root_cause_wait_;
  FirstError failure_;
  Clock::time_point abort_time_;  // Constant once the failure is raised.

  std::mutex mutex_;
  std::condition_variable changed_;
  std::multimap<int, std::shared_ptr<Communicator>> by_owner_;
  bool is_stopping_ = false;
  std::thread watcher_;  // Started with the first communicator.
};

}  // namespace hvd
