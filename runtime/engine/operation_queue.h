// The interface for submitting operations and waiting for them, which Engine and
// PointToPointQueue implement.
#pragma once

#include <array>
#include <cstdint>
#include <ctime>
#include <span>
#include <string>

#include "common/deadline.h"
#include "rendezvous/health/heartbeat.h"
#include "runtime/engine/time_meter.h"
#include "runtime/negotiation/operation.h"

namespace hvd {

// Any thread may call it. Every submitted operation finishes, and only once its buffers are no
// longer in use. After a failure, all later operations fail with the same error.
class OperationQueue {
 public:
  OperationQueue() = default;
  OperationQueue(const OperationQueue&) = delete;
  OperationQueue& operator=(const OperationQueue&) = delete;
  virtual ~OperationQueue() = default;

  // Never waits. If it throws, the operation was not taken.
  virtual void submit(Operation& operation) = 0;
  // Both return whether the operation has finished.
  virtual bool wait(const Operation& operation, Deadline deadline) = 0;
  virtual bool poll(const Operation& operation) = 0;
  // Like wait(), but it also returns false once it has set `demanded` to the name of an on-demand
  // operation.
  virtual bool wait_or_demand(const Operation& operation, Deadline deadline,
                              std::string* /*demanded*/) {
    return wait(operation, deadline);
  }

  virtual void submit_and_wait(Operation& operation) {
    operation.is_blocking = true;
    submit(operation);
    wait(operation, Deadline::never());
  }

  // Blocks until the operation has finished, and throws its error.
  void run(Operation& operation) {
    submit_and_wait(operation);
    if (operation.error) throw Error(*operation.error);
  }
};

// Summarizes one queue's operations for heartbeats. The queue's mutex guards it.
class OperationLog {
 public:
  // These two run for every operation, so they rarely allocate.
  void note_submitted(Operation& operation) {
    operation.ticket = ++submitted_;
    if (operation.is_awaited_by_graph) meter_.begin_block();
  }
  // Also for an operation that has failed, or that was refused.
  void note_finished(const Operation& operation, bool has_succeeded);

  QueueActivity activity(std::span<const Operation* const> pending);
  // What has happened since the last call.
  QueueUsage usage();
  TimeMeter& meter() { return meter_; }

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
  std::uint64_t submitted_at_last_report_ = 0;
  std::uint64_t finished_ = 0;
  std::uint64_t finished_at_last_usage_ = 0;
  TimeMeter meter_;
  std::array<Finished, QueueActivity::kMaxFinished> last_finished_;  // A ring buffer.
  Clock::time_point sampled_at_ = Clock::now();
  std::clock_t cpu_time_ = std::clock();
};

// Identifies the operation in the heartbeats of all ranks.
std::uint64_t key_of(const Operation& operation);
// Leaves the key unset.
Wait to_wait(const Operation& operation);
// "ALLREDUCE 'loss'"
std::string describe(const Operation& operation);

}  // namespace hvd
