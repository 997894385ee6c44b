// Summarizes one queue's operations for heartbeats. The queue's mutex guards it.
#pragma once

#include <array>
#include <cstdint>
#include <ctime>
#include <span>
#include <string>

#include "common/deadline.h"
#include "rendezvous/health/activity.h"
#include "runtime/operation.h"

namespace hvd {

class OperationLog {
 public:
  // These two run for every operation, so they read no clock and rarely allocate.
  void note_submitted(Operation& operation) { operation.ticket = ++submitted_; }
  void note_finished(const Operation& operation);

  QueueActivity survey(std::span<const Operation* const> pending);

 private:
  struct Finished {
    Collective kind = Collective::kBarrier;
    std::string scope;
    std::string name;
    std::uint64_t sequence = 0;
  };

  // Whether the process has used almost no CPU time since the last call.
  bool sample_idleness();

  std::uint64_t submitted_ = 0;
  std::uint64_t submitted_at_last_survey_ = 0;
  std::uint64_t finished_ = 0;
  std::array<Finished, QueueActivity::kMaxFinished> last_finished_;  // A ring buffer.
  Clock::time_point sampled_at_ = Clock::now();
  std::clock_t cpu_time_ = std::clock();
};

// Leaves the key unset.
Wait to_wait(const Operation& operation);
// "ALLREDUCE 'loss'"
std::string describe(const Operation& operation);

}  // namespace hvd
