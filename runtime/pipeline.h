// One process set's way from announcement to result: a round of negotiation, then its transfers.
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

// One thread at a time drives it. A round may be begun by one thread and finished by another.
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

  // Waits for the other ranks, and runs what all have agreed on. Returns the operations that have
  // finished, or null if woken or past the deadline; the round then stays open.
  const Verdicts* finish_round(Deadline deadline);
  // Call it when no round will ever be finished again.
  void abandon_round();
  // A member has left after so many rounds. Any thread may call this one.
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
