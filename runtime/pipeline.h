// Runs the rounds of one process set: it negotiates, and then executes what the ranks have agreed
// on.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "backends/backend.h"
#include "runtime/executor.h"
#include "runtime/negotiation/negotiator.h"
#include "runtime/settings.h"

namespace hvd {

class GpuContext;
class GpuExecutor;

// Only one thread at a time may drive it. One thread may begin a round and another finish it.
class Pipeline {
 public:
  Pipeline(Backend& backend, Membership members, const Tuning& tuning, const Recorder& recorder,
           GpuContext& gpu);
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;
  ~Pipeline();

  bool is_in_round() const { return is_in_round_; }

  // Any thread may call this one.
  bool is_transferring() const { return is_transferring_.load(std::memory_order_relaxed); }

  // Never waits. `has_no_others` tells that the rank has nothing else pending.
  void begin_round(std::span<Operation* const> operations, bool has_no_others);

  // Waits for the other ranks, and runs what all have agreed on. Returns the finished operations,
  // or null if woken or past the deadline, in which case the round stays open.
  const Verdicts* finish_round(Deadline deadline);
  // Call it when no round will ever be finished again.
  void abandon_round();
  // Reports that a member has left after `rounds` rounds. Any thread may call this method.
  void note_departure(std::uint64_t rounds, const Error& cause);

 private:
  void run(std::span<Operation* const> operations, bool have_all_reserved);
  Cargo cargo_for(std::span<Operation* const> operations);

  Membership members_;
  Recorder recorder_;
  Rounds* rounds_;
  std::size_t max_cargo_;
  Negotiator negotiator_;
  Executor executor_;
  std::unique_ptr<GpuExecutor> gpu_executor_;
  bool is_in_round_ = false;
  std::atomic<bool> is_transferring_ = false;
  std::uint64_t round_number_ = 0;  // Counts from 1.
};

}  // namespace hvd
