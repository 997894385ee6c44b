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
  // `session` is null in a process on its own. Otherwise it is told why this rank cannot go on,
  // and the job's verdict comes back through fail().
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
  // For a rank that is blocked in the set of `ranks`: the name of an on-demand operation for which
  // one of them waits here, or "". An idle engine takes part in a round, to know the next time.
  std::string find_demand_by(const std::vector<int>& ranks);

  // From now on it throws `refusal` at all but agreements.
  void seal(const Error& refusal);
  // Keeps the engine's thread on one core, and says whether that worked.
  bool pin(int core);

  // Interrupts every wait, and fails what is pending and what comes later.
  void fail(const Error& cause);
  // The same, once we too have finished the rounds that every departed peer had.
  void fail_after(std::uint64_t rounds, const Error& cause);

  // Like fail(), unless fail_after() has set an end already.
  void fail_unless_ending(const Error& cause);

  // Lets a running transfer end, fails the rest, and returns the number of finished rounds.
  // Connections stay open until close(), so that peers can hear of the departure first.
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

  // The driver's own.
  std::unique_ptr<Backend> backend_;  // Others may wake or abort it, under the mutex.
  Pipeline pipeline_;
  std::vector<Operation*> announcing_;

  std::mutex mutex_;  // For all below, and for the operations' is_finished.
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
  std::condition_variable changed_;  // For all but the idle own thread.

  std::optional<Clock::time_point> own_thread_due_;
  std::size_t pending_at_summons_ = 0;
  bool own_thread_has_alarm_ = false;
  std::condition_variable own_thread_summoned_;
  std::once_flag own_thread_joined_;
  std::thread own_thread_;
};

}  // namespace hvd
