// Runs one process set's operations, and decides which thread does the work.
//
// The pipeline has one driver at a time. Where the backend allows it, a thread that waits for a
// result drives, so that a blocking call involves no other thread. The engine's own thread drives
// whenever work is pending and nobody waits. With nothing pending, nothing runs: there is no timer.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "backends/backend.h"
#include "rendezvous/session.h"
#include "runtime/gpu/batch_trigger.h"
#include "runtime/operation_queue.h"
#include "runtime/pending_operations.h"
#include "runtime/pipeline.h"

namespace hvd {

class Engine final : public OperationQueue {
 public:
  // `session` is null in a process without a job. Otherwise the engine reports its failures there,
  // and the job's root cause comes back through fail().
  Engine(std::unique_ptr<Backend> backend, Membership members, const Tuning& tuning,
         const Recorder& recorder, Session* session, GpuContext& gpu);
  ~Engine() override;

  void submit(Operation& operation) override;
  bool wait(const Operation& operation, Deadline deadline) override;
  bool wait_or_demand(const Operation& operation, Deadline deadline,
                      std::string* demanded) override;
  bool poll(const Operation& operation) override;
  QueueActivity survey();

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

  void run_own_thread();
  bool has_work() const { return !pending_.empty() || is_listening_; }
  bool is_in_burst(Clock::time_point due) const;
  void summon_own_thread();
  void summon_own_thread_soon();
  void summon_own_thread_now();

  template <typename Condition>
  void drive_while(Lock& lock, Driver driver, Deadline deadline, Condition condition);
  void take_turn(Lock& lock, Deadline deadline);
  bool await_peer(Lock& lock, Deadline deadline);
  void handle_fault(Lock& lock, const Error& fault);
  void fail_locked(const Error& cause);
  void heed_departure();
  void settle();
  void report_interruption(const Operation* operation);

  const Backend::Traits traits_;
  const Clock::duration gather_time_;
  Session* const session_;

  // Only the driving thread uses these.
  std::unique_ptr<Backend> backend_;  // Others may wake or abort it, under the mutex.
  Pipeline pipeline_;
  std::vector<Operation*> announcing_;

  std::mutex mutex_;  // Guards the members below, and the operations' is_finished.
  PendingOperations pending_;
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
  std::size_t pending_at_summons_ = 0;
  bool own_thread_has_alarm_ = false;
  std::condition_variable own_thread_summoned_;
  std::once_flag own_thread_joined_;
  std::thread own_thread_;
};

}  // namespace hvd
