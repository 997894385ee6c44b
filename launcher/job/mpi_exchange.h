// The launcher's part of the MPI world: it joins fences across hosts, and detects MPI waits that
// cannot end.
#pragma once

#include <chrono>
#include <functional>
#include <set>
#include <string>

#include "launcher/agent/protocol.h"
#include "launcher/supervisor/worker_table.h"
#include "launcher/system/event_loop.h"

namespace hvd::launcher {

// It reports nothing once a rank has failed, since that failure is then ending the job.
class MpiExchange {
 public:
  // Zero means never.
  struct Limits {
    std::chrono::seconds warning{};
    std::chrono::seconds shutdown{};
  };
  struct Handlers {
    std::function<void(const order::MpiRelease& release)> on_release;  // To be sent to every host.
    std::function<void(const std::string& text)> on_warning;
    std::function<void(const std::string& cause)> on_failure;
  };

  MpiExchange(EventLoop& loop, const WorkerTable& worker_table, Limits limits, Handlers handlers);

  void on(const report::MpiEntered& entered);
  void on(const report::MpiFence& fence);
  void on(const report::MpiFinalized& finalized);
  void on(const report::MpiFailed& failed);
  void on(const report::Exited& exited);

 private:
  void check_for_the_missing();
  void watch(Clock::time_point since);
  void warn_later(Clock::time_point since);
  std::string describe_wait(Clock::time_point since) const;
  std::set<int> late_ranks() const;
  void fail(const std::string& cause);

  const WorkerTable* worker_table_;
  Limits limits_;
  Handlers handlers_;
  Timer warning_timer_;
  Timer shutdown_timer_;

  std::set<int> starting_;  // The workers in MPI_Init. Cleared once all have entered it.
  std::set<int> inside_;    // Between MPI_Init and MPI_Finalize, even if they have exited.
  std::set<int> exited_;
  int fence_count_ = 0;
  std::string fence_data_;
  bool is_over_ = false;
};

}  // namespace hvd::launcher
