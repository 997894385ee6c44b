// Observes the user's program for heartbeats: how many steps it takes, and whether any of its
// threads could still end a deadlock.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "common/deadline.h"
#include "rendezvous/health/heartbeat.h"

namespace hvd {

// Any thread may call it.
class ProgramMonitor {
 public:
  // Marks the calling thread as waiting for other ranks, for as long as it lives.
  class Waiting {
   public:
    explicit Waiting(ProgramMonitor& monitor) : count_(&monitor.note_caller()) { advance(); }
    Waiting(const Waiting&) = delete;
    Waiting& operator=(const Waiting&) = delete;
    ~Waiting() { advance(); }

   private:
    void advance() {
      count_->store(count_->load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
    }

    std::atomic<std::uint64_t>* count_;
  };

  // Notes that the calling thread takes part in the job. The result counts its waits.
  std::atomic<std::uint64_t>& note_caller();
  // Optimizers that take turns, as in a GAN, count as one.
  void note_step(std::uint64_t optimizer);

  // Sets `steps` and `is_idle`. It looks at the threads only if the rank `is_at_standstill`.
  void sample(Usage& usage, bool is_at_standstill);

 private:
  struct Caller {
    std::atomic<std::uint64_t> waits = 0;  // Odd during a wait.
    std::uint64_t sampled_waits = 0;
  };
  struct Work {
    Clock::time_point time;
    double seconds = 0;
  };

  bool is_process_resting();
  bool are_threads_blocked();

  std::mutex steps_mutex_;
  std::uint64_t steps_ = 0;
  std::vector<std::uint64_t> stepped_;  // The optimizers that have stepped since the last count.

  std::mutex mutex_;  // Guards the members below.
  std::map<pid_t, Caller> callers_;
  std::size_t callers_after_pruning_ = 0;
  std::optional<Work> last_work_;
  double excess_work_ = 0;
};

}  // namespace hvd
