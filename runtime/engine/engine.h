// Takes one process set's operations from submission to result. engine.cc follows that way in
// order.
//
// Operations advance in rounds, which one thread at a time runs: that thread is the "driver". A
// thread that waits for a result drives, so that a blocking call involves no other thread. Between
// hosts it does so only for a small operation. The engine's own thread drives whenever work is
// pending and nobody waits. With nothing pending, nothing runs: there is no timer.
#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "backends/interface/backend.h"
#include "rendezvous/session.h"
#include "runtime/bootstrap/settings.h"
#include "runtime/engine/executor.h"
#include "runtime/engine/operation_queue.h"
#include "runtime/gpu/batch_trigger.h"
#include "runtime/negotiation/negotiator.h"

namespace hvd {

// A hash table of operations by their scope and name. They are linked through their own fields, so
// that it rarely allocates.
class NamedOperations {
 public:
  // Returns false, and adds nothing, if it has an operation of that name.
  bool add(Operation& operation);
  void remove(Operation& operation);

 private:
  Operation*& bucket_of(const Operation& operation) {
    return buckets_[operation.name_hash & (buckets_.size() - 1)];
  }
  void link(Operation& operation);

  std::vector<Operation*> buckets_{nullptr};  // Their number is a power of two.
  std::size_t size_ = 0;
};

// The operations that one rank has submitted to a process set, and that have not yet finished.
class PendingOperations {
 public:
  std::size_t size() const { return all_.size(); }
  bool empty() const { return all_.empty(); }
  std::span<Operation* const> all() const { return all_; }
  bool has_unannounced() const { return !unannounced_.empty(); }
  // Whether there is just one, and it moves few bytes whatever the other ranks do.
  bool is_one_small() const;
  bool has_notifying() const { return notifying_count_ > 0; }

  // Numbers an unnamed operation. Throws, and changes nothing, if the name is in use.
  void add(Operation& operation);

  // Replaces the contents of `operations`.
  void take_unannounced(std::vector<Operation*>& operations);

  // These two hand operations back to their owners.
  void finish(Operation& operation);
  void fail_all(const Error& error);

  // The oldest operation that a caller waits for, or else the oldest of all. Null if there is none.
  const Operation* oldest_awaited() const;
  QueueActivity activity() { return log_.activity(all_); }
  OperationLog& log() { return log_; }

 private:
  std::vector<Operation*> all_;
  std::vector<Operation*> unannounced_;
  NamedOperations names_;
  std::uint64_t unnamed_count_ = 0;
  std::size_t notifying_count_ = 0;
  bool is_joining_ = false;
  OperationLog log_;
};

// Runs the rounds of one process set: it negotiates, and then executes what the ranks have agreed
// on.

class GpuContext;
class GpuExecutor;

// Only one thread at a time may drive it. One thread may begin a round and another finish it.
class RoundRunner {
 public:
  RoundRunner(Backend& backend, Membership members, const Tuning& tuning, const Recorder& recorder,
              GpuContext& gpu, TimeMeter& meter);
  RoundRunner(const RoundRunner&) = delete;
  RoundRunner& operator=(const RoundRunner&) = delete;
  ~RoundRunner();

  bool is_in_round() const { return is_in_round_; }

  // Any thread may call these two.
  bool is_transferring() const { return meter_->is_transferring(); }
  const Recorder& recorder() const { return recorder_; }

  // Never waits. `has_no_others` tells that the rank has nothing else pending.
  void begin_round(std::span<Operation* const> operations, bool has_no_others);

  // Waits for the other ranks, and runs what all have agreed on. Returns the finished operations,
  // or null if woken or past the deadline, in which case the round stays open.
  const Decisions* finish_round(Deadline deadline);
  // Call it when no round will ever be finished again.
  void abandon_round();
  // Reports that a member has left after `rounds` rounds. Any thread may call this method.
  void note_departure(std::uint64_t rounds, const Error& cause);

 private:
  void run(std::span<Operation* const> operations, bool have_all_reserved);
  InlinePayload payload_for(std::span<Operation* const> operations);

  Membership members_;
  Recorder recorder_;
  TimeMeter* meter_;
  Rounds* rounds_;
  std::size_t max_payload_;
  Negotiator negotiator_;
  Executor executor_;
  std::unique_ptr<GpuExecutor> gpu_executor_;
  bool is_in_round_ = false;
  std::uint64_t round_number_ = 0;  // Counts from 1.
};

class Engine final : public OperationQueue {
 public:
  // `session` is null in a process without a job. Otherwise the engine reports its failures there,
  // and the job's root cause comes back through fail().
  Engine(std::unique_ptr<Backend> backend, Membership members, const Tuning& tuning,
         const Recorder& recorder, Session* session, GpuContext& gpu);
  ~Engine() override;

  void submit(Operation& operation) override;
  void submit_and_wait(Operation& operation) override;
  bool wait(const Operation& operation, Deadline deadline) override;
  bool wait_or_demand(const Operation& operation, Deadline deadline,
                      std::string* demanded) override;
  bool poll(const Operation& operation) override;
  QueueActivity activity();
  QueueUsage usage();

  // Whether the operation is still waiting for other ranks to start it.
  bool is_unmatched(const Operation& operation);
  // For a rank that is blocked in another process set, whose members are `ranks`: returns the name
  // of an on-demand operation that one of them waits for in this set, or "". An idle engine then
  // takes part in one round, so that the next call can know.
  std::string find_demand_by(const std::vector<int>& ranks);

  // From now on, submit() throws `refusal` for everything except agreements.
  void seal(const Error& refusal);
  // Pins the engine's thread to one core, and returns whether that worked.
  bool pin(int core);

  // Interrupts every wait, and fails all pending and future operations.
  void fail(const Error& cause);
  // Like fail(), but only once we have finished `rounds`, as the departed peer did.
  void fail_after(std::uint64_t rounds, const Error& cause);

  // Like fail(), unless fail_after() has been called.
  void fail_unless_ending(const Error& cause);

  // Lets a running transfer finish, fails the other operations, and returns the number of finished
  // rounds. Connections stay open until close(), so that peers learn of the departure first.
  std::uint64_t stop(const Error& cause);
  void close();

 private:
  using Lock = std::unique_lock<std::mutex>;
  enum class Driver : std::uint8_t { kNobody, kCaller, kOwnThread };
  struct Departure {
    std::uint64_t rounds;
    Error cause;
  };

  void submit_locked(Operation& operation);
  bool wait_locked(Lock& lock, const Operation& operation, Deadline deadline,
                   std::string* demanded);
  bool callers_may_drive() const;
  void run_own_thread();
  bool has_work() const { return !pending_.empty() || is_listening_; }
  bool is_in_burst(Clock::time_point due) const;
  void schedule_own_thread();
  void schedule_own_thread_soon();
  void schedule_own_thread_now();

  template <typename Condition>
  void drive_while(Lock& lock, Driver driver, Deadline deadline, Condition condition);
  void run_round(Lock& lock, Deadline deadline);
  bool await_peer(Lock& lock, Deadline deadline);
  void handle_fault(Lock& lock, const Error& fault);
  void fail_locked(const Error& cause);
  void apply_departure();
  void settle();
  void report_interruption(const Operation* operation);

  const Backend::Traits traits_;
  const Clock::duration gather_time_;
  Session* const session_;

  PendingOperations pending_;  // Guarded by the mutex. It comes first, since it holds the meter.

  // Only the driving thread uses these.
  std::unique_ptr<Backend> backend_;  // Others may wake or abort it, under the mutex.
  RoundRunner round_runner_;
  std::vector<Operation*> announcing_;

  std::mutex mutex_;             // Guards the members below, and the operations' is_finished.
  std::vector<Demand> demands_;  // As of the last round.
  bool is_listening_ = false;
  BatchTrigger gpu_trigger_;
  Driver driver_ = Driver::kNobody;
  bool driver_awaits_peer_ = false;
  int waiting_callers_ = 0;
  std::uint64_t finished_rounds_ = 0;
  std::optional<Departure> departure_;
  std::optional<Error> failure_;
  std::optional<Error> seal_;
  bool is_stopping_ = false;
  std::condition_variable changed_;  // All threads wait on this, except the idle background thread.

  std::optional<Clock::time_point> own_thread_due_;
  std::size_t pending_when_scheduled_ = 0;
  bool own_thread_has_timeout_ = false;
  std::condition_variable own_thread_scheduled_;
  std::once_flag own_thread_joined_;
  std::thread own_thread_;
};

}  // namespace hvd
