#include "runtime/engine.h"

#include <pthread.h>

#include <algorithm>
#include <utility>

#include "common/scope_exit.h"
#include "common/thread.h"

namespace hvd {
namespace {

// A caller that submits this many operations within Tuning::gather_time does little else, and will
// soon wait, so the background thread stays out. It would interrupt the ranks at different points,
// which makes their rounds more expensive.
constexpr std::size_t kBurst = 128;
constexpr Clock::time_point kAtOnce = Clock::time_point::min();

template <typename Action>
auto unlocked(std::unique_lock<std::mutex>& lock, Action action) {
  lock.unlock();
  const ScopeExit relock([&] { lock.lock(); });
  return action();
}

}  // namespace

Engine::Engine(std::unique_ptr<Backend> backend, Membership members, const Tuning& tuning,
               const Recorder& recorder, Session* session, GpuContext& gpu)
    : traits_(backend->traits()),
      gather_time_(tuning.gather_time),
      session_(session),
      backend_(std::move(backend)),
      pipeline_(*backend_, std::move(members), tuning, recorder, gpu),
      own_thread_(start_thread("hvd-engine", [this] { run_own_thread(); })) {}

Engine::~Engine() { stop(Error(ErrorKind::kShutDown, "its process set is gone")); }

void Engine::submit(Operation& operation) {
  const Lock lock(mutex_);
  if (seal_ && operation.description.kind != Collective::kAgreement) throw Error(*seal_);
  if (failure_) {
    report_interruption(&operation);
    throw Error(*failure_);
  }
  pending_.add(operation);
  if (std::exchange(driver_awaits_peer_, false)) backend_->rounds().wake();
  if (operation.is_blocking && traits_.callers_may_drive) return;
  if (operation.notify != nullptr) return summon_own_thread_now();
  if (!operation.gpu || operation.is_blocking) return summon_own_thread();
  const bool is_due = gpu_trigger_.note_submitted(operation, Clock::now());
  is_due ? summon_own_thread_now() : summon_own_thread_soon();
}

bool Engine::wait(const Operation& operation, Deadline deadline) {
  return wait_or_demand(operation, deadline, nullptr);
}

bool Engine::wait_or_demand(const Operation& operation, Deadline deadline, std::string* demanded) {
  const auto find_demand = [&] {
    if (demanded == nullptr) return demands_.end();
    return std::ranges::find_if(demands_, [&](const Demand& each) {
      return std::ranges::count(each.blocked, &operation) > 0;
    });
  };
  const auto goes_on = [&] {
    return !operation.is_finished && !deadline.has_passed() && find_demand() == demands_.end();
  };
  Lock lock(mutex_);
  if (operation.gpu) gpu_trigger_.note_awaited();
  if (operation.is_finished) return true;
  operation.is_awaited = true;
  ++waiting_callers_;
  if (!traits_.callers_may_drive) summon_own_thread_now();
  for (bool waits = find_demand() == demands_.end(); waits; waits = goes_on()) {
    if (traits_.callers_may_drive && driver_ == Driver::kNobody) {
      drive_while(lock, Driver::kCaller, deadline, goes_on);
      continue;
    }
    // Take over from the background thread: unlike it we may spin, and we need no wake-up
    // afterwards.
    if (traits_.callers_may_drive && driver_ == Driver::kOwnThread) backend_->rounds().wake();
    if (deadline.is_never()) {
      changed_.wait(lock);
    } else {
      changed_.wait_until(lock, deadline.time());
    }
  }
  if (const auto demand = find_demand(); demand != demands_.end()) {
    *demanded = demand->name;
    std::erase(demand->blocked, &operation);  // So that waiting again does not return at once.
  }
  --waiting_callers_;
  summon_own_thread();
  return operation.is_finished;
}

bool Engine::poll(const Operation& operation) {
  const Lock lock(mutex_);
  if (!operation.is_finished) summon_own_thread_now();
  return operation.is_finished;
}

QueueActivity Engine::survey() {
  const Lock lock(mutex_);
  return pending_.survey();
}

bool Engine::is_unmatched(const Operation& operation) {
  const Lock lock(mutex_);
  return !operation.is_finished && !pipeline_.is_transferring();
}

std::string Engine::find_demand_by(const std::vector<int>& ranks) {
  const Lock lock(mutex_);
  for (const Demand& demand : demands_) {
    const std::vector<int> waiting = demand.ranks.known_ranks();
    if (std::ranges::find_first_of(waiting, ranks) != waiting.end()) return demand.name;
  }
  if (pending_.empty() && !failure_ && !seal_) {
    is_listening_ = true;
    summon_own_thread_now();
  }
  return "";
}

void Engine::seal(const Error& refusal) {
  const Lock lock(mutex_);
  seal_ = refusal;
}

bool Engine::pin(int core) {
  cpu_set_t cores{};
  if (core < CPU_SETSIZE) CPU_SET(core, &cores);
  return ::pthread_setaffinity_np(own_thread_.native_handle(), sizeof(cores), &cores) == 0;
}

void Engine::fail(const Error& cause) {
  const Lock lock(mutex_);
  fail_locked(cause);
}

void Engine::fail_after(std::uint64_t rounds, const Error& cause) {
  const Lock lock(mutex_);
  if (!departure_) departure_ = Departure{rounds, cause};
  departure_->rounds = std::min(departure_->rounds, rounds);
  pipeline_.note_departure(rounds, cause);
  heed_departure();
  changed_.notify_all();
}

void Engine::fail_unless_ending(const Error& cause) {
  const Lock lock(mutex_);
  if (!departure_) fail_locked(cause);
}

std::uint64_t Engine::stop(const Error& cause) {
  Lock lock(mutex_);
  is_stopping_ = true;
  if (!failure_) failure_ = cause;
  if (backend_) backend_->rounds().wake();
  settle();
  unlocked(lock, [this] { std::call_once(own_thread_joined_, [this] { own_thread_.join(); }); });
  return finished_rounds_;
}

void Engine::close() {
  std::unique_ptr<Backend> closing;  // Destroyed after the mutex is released.
  const Lock lock(mutex_);
  closing = std::move(backend_);
}

void Engine::run_own_thread() {
  Lock lock(mutex_);
  while (!failure_ || driver_ != Driver::kNobody) {
    if (!own_thread_due_) {
      own_thread_summoned_.wait(lock);
    } else if (const Clock::time_point due = *own_thread_due_; Clock::now() < due) {
      own_thread_has_alarm_ = true;
      own_thread_summoned_.wait_until(lock, due);
      own_thread_has_alarm_ = false;
    } else if (is_in_burst(due)) {
      own_thread_due_.reset();
      summon_own_thread_soon();
    } else {
      drive_while(lock, Driver::kOwnThread, Deadline::never(), [this] {
        return has_work() && !(traits_.callers_may_drive && waiting_callers_ > 0);
      });
    }
  }
  // Close the backend, or Gloo's thread would spin on data that nobody receives any more.
  if (!is_stopping_) unlocked(lock, [this] { close(); });
}

bool Engine::is_in_burst(Clock::time_point due) const {
  return due != kAtOnce && !traits_.has_spare_core &&
         pending_.size() >= pending_at_summons_ + kBurst;
}

// These do nothing while a thread is driving: it handles the pending work, and calls them again if
// it stops early.
void Engine::summon_own_thread() {
  const bool is_urgent = traits_.has_spare_core || pending_.has_notifying();
  is_urgent ? summon_own_thread_now() : summon_own_thread_soon();
}

void Engine::summon_own_thread_soon() {
  if (driver_ != Driver::kNobody || !has_work() || own_thread_due_) return;
  own_thread_due_ = Clock::now() + gather_time_;
  pending_at_summons_ = pending_.size();
  // If the thread already sleeps with a timeout, that is an earlier one, so a loop of quick calls
  // wakes nobody.
  if (!own_thread_has_alarm_) own_thread_summoned_.notify_one();
}

void Engine::summon_own_thread_now() {
  if (driver_ != Driver::kNobody || !has_work()) return;
  own_thread_due_ = kAtOnce;
  own_thread_summoned_.notify_one();
}

template <typename Condition>
void Engine::drive_while(Lock& lock, Driver driver, Deadline deadline, Condition condition) {
  driver_ = driver;
  own_thread_due_.reset();
  backend_->allow_spinning(driver == Driver::kCaller || traits_.has_spare_core);
  try {
    do {
      take_turn(lock, deadline);
    } while (!failure_ && condition());
  } catch (const Error& fault) {
    handle_fault(lock, fault);
  } catch (const std::exception& fault) {
    handle_fault(lock, Error(ErrorKind::kSystem, fault.what()));
  }
  driver_ = Driver::kNobody;
  settle();
}

// Runs one round for the pending operations, unless it is woken or the deadline passes.
void Engine::take_turn(Lock& lock, Deadline deadline) {
  const bool begins = !pipeline_.is_in_round();
  if (begins) {
    if (!pending_.has_unannounced() && !is_listening_ && !await_peer(lock, deadline)) return;
    pending_.take_unannounced(announcing_);
    gpu_trigger_.note_announced();
  }
  const bool has_no_others = announcing_.size() == pending_.size();
  const Verdicts* verdicts = unlocked(lock, [&] {
    if (begins) pipeline_.begin_round(announcing_, has_no_others);
    return pipeline_.finish_round(deadline);
  });
  if (verdicts == nullptr) return;

  for (Operation* operation : verdicts->agreed) pending_.finish(*operation);
  for (Operation* operation : verdicts->refused) pending_.finish(*operation);
  demands_ = verdicts->demands;
  is_listening_ = false;
  ++finished_rounds_;
  heed_departure();
  changed_.notify_all();
}

// All our operations are announced and unmatched, so sleep until a peer begins the next round.
bool Engine::await_peer(Lock& lock, Deadline deadline) {
  driver_awaits_peer_ = true;
  const ScopeExit reset([this] { driver_awaits_peer_ = false; });
  return unlocked(lock, [&] { return backend_->rounds().await_peer(deadline); });
}

void Engine::handle_fault(Lock& lock, const Error& fault) {
  if (fault.kind() == ErrorKind::kTransport) {
    changed_.wait_for(lock, Session::kVerdictLimit, [this] { return failure_ || departure_; });
  }
  // Blame a departure only for a broken connection or a later round. Any other fault is our own,
  // and must be reported, or other ranks would wait for ever.
  const bool is_due_to_departure = departure_ && (fault.kind() == ErrorKind::kTransport ||
                                                  finished_rounds_ >= departure_->rounds);
  if (is_due_to_departure) return fail_locked(departure_->cause);
  // A rank that is leaving must still report a failed launch that it had agreed to.
  const bool breaks_promise = is_stopping_ && fault.kind() == ErrorKind::kSystem;
  if (failure_ && !breaks_promise) return fail_locked(*failure_);
  if (session_ != nullptr) {
    session_->report_failure(fault.what());
    // Another rank may have failed first, and all should name the same cause.
    changed_.wait_for(lock, Session::kVerdictLimit, [this] { return failure_.has_value(); });
  }
  fail_locked(Error(ErrorKind::kJobFailed, std::string("this rank ") + fault.what()));
}

void Engine::fail_locked(const Error& cause) {
  if (!failure_) failure_ = cause;
  if (backend_) backend_->abort(cause);
  settle();
}

void Engine::heed_departure() {
  if (departure_ && finished_rounds_ >= departure_->rounds) fail_locked(departure_->cause);
}

// Call it after a change of driver or a failure. Operations fail only once no thread uses their
// buffers.
void Engine::settle() {
  if (failure_ && driver_ == Driver::kNobody) {
    report_interruption(pending_.foremost());
    pipeline_.abandon_round();
    demands_.clear();
    is_listening_ = false;
    pending_.fail_all(*failure_);
    own_thread_due_.reset();
    own_thread_summoned_.notify_one();
  }
  changed_.notify_all();
}

// After stop() the session may be gone, and the operation was not interrupted by another rank.
void Engine::report_interruption(const Operation* operation) {
  if (operation == nullptr || session_ == nullptr || is_stopping_) return;
  session_->report_interruption(describe(*operation));
}

}  // namespace hvd
