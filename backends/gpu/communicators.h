// All NCCL communicators of one rank. It polls them for errors, and aborts them if the job fails.
#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "backends/gpu/communicator.h"
#include "common/deadline.h"

namespace hvd {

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
  Communicators(Report report, std::chrono::seconds verdict_limit);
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
  const std::chrono::seconds verdict_limit_;
  FirstError failure_;
  Clock::time_point abort_time_;  // Constant once the failure is raised.

  std::mutex mutex_;
  std::condition_variable changed_;
  std::multimap<int, std::shared_ptr<Communicator>> by_owner_;
  bool is_stopping_ = false;
  std::thread watcher_;  // Started with the first communicator.
};

}  // namespace hvd
