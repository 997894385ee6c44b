#include "runtime/engine/engine.h"

#include <fmt/core.h>
#include <pthread.h>

#include <algorithm>
#include <utility>

#include "common/scope_exit.h"
#include "common/thread.h"
#include "runtime/engine/gpu_executor.h"

namespace hvd {
namespace {

// Reserves memory, so that the push_back that follows cannot throw.
void make_room(std::vector<Operation*>& operations) {
  if (operations.size() == operations.capacity()) operations.reserve(2 * operations.size() + 1);
}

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
      round_runner_(*backend_, std::move(members), tuning, recorder, gpu, pending_.log().meter()),
      own_thread_(start_thread("hvd-engine", [this] { run_own_thread(); })) {}

Engine::~Engine() { stop(Error(ErrorKind::kShutDown, "its process set is gone")); }

RoundRunner::RoundRunner(Backend& backend, Membership members, const Tuning& tuning,
                         const Recorder& recorder, GpuContext& gpu, TimeMeter& meter)
    : members_(std::move(members)),
      recorder_(recorder),
      meter_(&meter),
      rounds_(&backend.rounds()),
      max_payload_(backend.traits().max_payload),
      negotiator_(members_.own_rank, members_.size(), tuning.cache_capacity),
      executor_(backend, members_, tuning.fusion_threshold, recorder),
      gpu_executor_(std::make_unique<GpuExecutor>(gpu, executor_, members_, tuning.fusion_threshold,
                                                  recorder)) {}

RoundRunner::~RoundRunner() = default;

// ---- 1. The caller submits the operation, and waits ----

void Engine::submit(Operation& operation) {
  const Lock lock(mutex_);
  submit_locked(operation);
}

void Engine::submit_and_wait(Operation& operation) {
  operation.is_blocking = true;
  Lock lock(mutex_);
  submit_locked(operation);
  wait_locked(lock, operation, Deadline::never(), nullptr);
}

void Engine::submit_locked(Operation& operation) {
  if (seal_ && operation.description.kind != Collective::kAgreement) throw Error(*seal_);
  if (failure_) {
    report_interruption(&operation);
    throw Error(*failure_);
  }
  pending_.add(operation);
  if (round_runner_.recorder().is_on()) round_runner_.recorder().note_submitted(operation);
  if (std::exchange(driver_awaits_peer_, false)) backend_->rounds().wake();
  if (operation.is_blocking && callers_may_drive()) return;
  if (operation.notify != nullptr) return schedule_own_thread_now();
  if (!operation.gpu || operation.is_blocking) return schedule_own_thread();
  const bool is_due = gpu_trigger_.note_submitted(operation, Clock::now());
  is_due ? schedule_own_thread_now() : schedule_own_thread_soon();
}

void PendingOperations::add(Operation& operation) {
  if (is_joining_) {
    throw Error(ErrorKind::kInvalidArgument,
                "this rank is in join(), and can start nothing until every rank has joined");
  }
  make_room(all_);
  make_room(unannounced_);
  if (operation.encoded.empty()) {
    encode(operation.description, operation.encoded);
    operation.name_hash = std::hash<std::string_view>()(full_name_in(operation.encoded));
  }
  if (operation.description.kind == Collective::kJoin) {
    is_joining_ = true;
  } else if (operation.description.name.empty()) {
    operation.sequence = ++unnamed_count_;
  } else if (!names_.add(operation)) {
    throw Error(ErrorKind::kInvalidArgument,
                fmt::format("{} has the same name as another tensor that is still in flight on "
                            "this rank; wait for that one first, or choose another name",
                            operation.label()));
  }
  log_.note_submitted(operation);
  if (operation.notify != nullptr) ++notifying_count_;
  operation.place = all_.size();
  all_.push_back(&operation);
  unannounced_.push_back(&operation);
}

bool NamedOperations::add(Operation& operation) {
  for (const Operation* other = bucket_of(operation); other != nullptr; other = other->next_named) {
    if (other->name_hash == operation.name_hash &&
        full_name_in(other->encoded) == full_name_in(operation.encoded)) {
      return false;
    }
  }
  if (2 * size_ >= buckets_.size()) {
    for (Operation* next : std::exchange(buckets_, std::vector<Operation*>(2 * buckets_.size()))) {
      while (next != nullptr) link(*std::exchange(next, next->next_named));
    }
  }
  link(operation);
  ++size_;
  return true;
}

void NamedOperations::link(Operation& operation) {
  operation.next_named = std::exchange(bucket_of(operation), &operation);
}

void NamedOperations::remove(Operation& operation) {
  Operation** place = &bucket_of(operation);
  while (*place != &operation) place = &(*place)->next_named;
  *place = operation.next_named;
  --size_;
}

bool Engine::wait(const Operation& operation, Deadline deadline) {
  return wait_or_demand(operation, deadline, nullptr);
}

bool Engine::wait_or_demand(const Operation& operation, Deadline deadline, std::string* demanded) {
  Lock lock(mutex_);
  return wait_locked(lock, operation, deadline, demanded);
}

bool Engine::wait_locked(Lock& lock, const Operation& operation, Deadline deadline,
                         std::string* demanded) {
  const auto find_demand = [&] {
    if (demanded == nullptr) return demands_.end();
    return std::ranges::find_if(demands_, [&](const Demand& each) {
      return std::ranges::count(each.blocked, &operation) > 0;
    });
  };
  const auto goes_on = [&] {
    return !operation.is_finished && !deadline.has_passed() && find_demand() == demands_.end();
  };
  if (operation.gpu) gpu_trigger_.note_awaited();
  if (operation.is_finished) return true;
  operation.is_awaited = true;
  ++waiting_callers_;
  pending_.log().meter().begin_block();
  for (bool waits = find_demand() == demands_.end(); waits; waits = goes_on()) {
    if (!callers_may_drive()) {
      schedule_own_thread_now();
    } else if (driver_ == Driver::kNobody) {
      drive_while(lock, Driver::kCaller, deadline,
                  [&] { return goes_on() && callers_may_drive(); });
      continue;
    } else if (driver_ == Driver::kOwnThread) {
      // Take over from the background thread: unlike it we may spin, and we need no wake-up
      // afterwards.
      backend_->rounds().wake();
    }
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
  pending_.log().meter().end_block();
  --waiting_callers_;
  schedule_own_thread();
  return operation.is_finished;
}

bool Engine::poll(const Operation& operation) {
  const Lock lock(mutex_);
  if (!operation.is_finished) schedule_own_thread_now();
  return operation.is_finished;
}

// ---- 2. One thread drives rounds: the waiting caller, or else the engine's own thread ----

// A transfer ignores the caller's deadline, and so its Ctrl-C. Between hosts, only a small one is
// sure to be short.
bool Engine::callers_may_drive() const { return traits_.is_within_host || pending_.is_one_small(); }

bool PendingOperations::is_one_small() const {
  constexpr std::size_t kSmallBytes = std::size_t{64} << 10;
  if (all_.size() != 1 || all_.front()->buffers.size() > 1) return false;
  const Operation& operation = *all_.front();
  const Collective kind = operation.description.kind;
  if (kind == Collective::kBarrier) return true;
  return (kind == Collective::kAllreduce || kind == Collective::kBroadcast) && !operation.gpu &&
         operation.buffers.front().bytes <= kSmallBytes;
}

template <typename Condition>
void Engine::drive_while(Lock& lock, Driver driver, Deadline deadline, Condition condition) {
  driver_ = driver;
  own_thread_due_.reset();
  backend_->allow_spinning(driver == Driver::kCaller ||
                           (traits_.is_within_host && traits_.has_spare_core));
  try {
    do {
      run_round(lock, deadline);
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
void Engine::run_round(Lock& lock, Deadline deadline) {
  const bool begins = !round_runner_.is_in_round();
  if (begins) {
    if (!pending_.has_unannounced() && !is_listening_ && !await_peer(lock, deadline)) return;
    pending_.take_unannounced(announcing_);
    gpu_trigger_.note_announced();
  }
  const bool has_no_others = announcing_.size() == pending_.size();
  const Decisions* decisions = unlocked(lock, [&] {
    if (begins) round_runner_.begin_round(announcing_, has_no_others);
    return round_runner_.finish_round(deadline);
  });
  if (decisions == nullptr) return;

  for (Operation* operation : decisions->agreed) pending_.finish(*operation);
  for (Operation* operation : decisions->refused) pending_.finish(*operation);
  if (!demands_.empty() || !decisions->demands.empty()) demands_ = decisions->demands;
  is_listening_ = false;
  ++finished_rounds_;
  apply_departure();
  if (waiting_callers_ > (driver_ == Driver::kCaller ? 1 : 0)) changed_.notify_all();
}

// All our operations are announced and unmatched, so sleep until a peer begins the next round.
bool Engine::await_peer(Lock& lock, Deadline deadline) {
  driver_awaits_peer_ = true;
  const ScopeExit reset([this] { driver_awaits_peer_ = false; });
  return unlocked(lock, [&] { return backend_->rounds().await_peer(deadline); });
}

void PendingOperations::take_unannounced(std::vector<Operation*>& operations) {
  operations.clear();
  operations.swap(unannounced_);
}

// ---- 3. A round tells every rank which operations all have submitted ----

void RoundRunner::begin_round(std::span<Operation* const> operations, bool has_no_others) {
  if (recorder_.is_on()) recorder_.note_round();
  InlinePayload payload = payload_for(operations);
  gpu_executor_->note_announced(operations);
  // A rank with GPU work uses the inline payload to say that it has reserved a launch. It never
  // sends allreduce data in the same round, so the two kinds of payload cannot be confused.
  if (gpu_executor_->has_pending()) {
    const bool has_reserved = payload.bytes.empty() && gpu_executor_->reserve_launch();
    payload =
        has_reserved ? InlinePayload{"r", {DataType::kUint8, ReduceOp::kMax}} : InlinePayload{};
  }
  rounds_->begin(negotiator_.announce(operations, has_no_others), payload,
                 negotiator_.has_unmatched());
  is_in_round_ = true;
  ++round_number_;
}

// A single small allreduce sends its input along with the round, and then completes after one wait.
InlinePayload RoundRunner::payload_for(std::span<Operation* const> operations) {
  if (operations.size() != 1) return {};
  Operation& operation = *operations.front();
  if (operation.buffers.size() != 1 || operation.description.is_on_gpu) return {};
  return executor_.payload_for(operation, max_payload_);
}

const Decisions* RoundRunner::finish_round(Deadline deadline) {
  const RoundResult* round = rounds_->await_end(deadline);
  if (round == nullptr) return nullptr;
  is_in_round_ = false;
  if (recorder_.is_on()) recorder_.note_heard(negotiator_, round->messages);
  const Decisions& decisions = negotiator_.conclude(round->messages);
  if (recorder_.is_on()) recorder_.note_decisions(decisions);
  const bool have_all_carried = !round->payload.empty();
  const bool has_payload =
      decisions.is_unanimous && have_all_carried && !gpu_executor_->has_pending();
  if (!has_payload || !executor_.finish_from_payload(*decisions.agreed.front(), round->payload)) {
    gpu_executor_->note_settled(decisions.agreed);
    gpu_executor_->note_settled(decisions.refused);
    meter_->begin_transfer();
    const ScopeExit end_transfer([this] { meter_->end_transfer(); });
    run(decisions.agreed, have_all_carried);
  }
  return &decisions;
}

// ---- 4. The executor runs those, and they go back to their callers ----

// GPU work goes first, since it only has to be queued.
void RoundRunner::run(std::span<Operation* const> operations, bool have_all_reserved) {
  for (Operation* operation : operations) refuse_if_without_rows(*operation);
  const auto is_on_gpu = [](const Operation* each) { return each->description.is_on_gpu; };
  if (std::ranges::none_of(operations, is_on_gpu)) {
    gpu_executor_->cancel_reservation();
    return executor_.run(operations);
  }
  std::vector<Operation*> on_gpu;
  std::vector<Operation*> on_host;
  for (Operation* each : operations) (is_on_gpu(each) ? on_gpu : on_host).push_back(each);
  have_all_reserved ? gpu_executor_->run_reserved(on_gpu, round_number_)
                    : gpu_executor_->run(on_gpu);
  executor_.run(on_host);
}

void PendingOperations::finish(Operation& operation) {
  if (operation.is_stand_in) return;
  if (operation.description.kind == Collective::kJoin) {
    is_joining_ = false;
    unnamed_count_ = 0;  // The ranks started different numbers of unnamed operations.
  }
  if (!operation.description.name.empty()) names_.remove(operation);
  if (operation.notify != nullptr) --notifying_count_;
  all_.back()->place = operation.place;
  all_[operation.place] = all_.back();
  all_.pop_back();
  log_.note_finished(operation, !operation.error);
  operation.mark_finished();
}

// ---- When the engine's own thread drives ----

void Engine::run_own_thread() {
  if (!traits_.is_within_host) ask_to_run_promptly();
  Lock lock(mutex_);
  while (!failure_ || driver_ != Driver::kNobody) {
    if (!own_thread_due_) {
      own_thread_scheduled_.wait(lock);
    } else if (const Clock::time_point due = *own_thread_due_; Clock::now() < due) {
      own_thread_has_timeout_ = true;
      own_thread_scheduled_.wait_until(lock, due);
      own_thread_has_timeout_ = false;
    } else if (is_in_burst(due)) {
      own_thread_due_.reset();
      schedule_own_thread_soon();
    } else {
      drive_while(lock, Driver::kOwnThread, Deadline::never(),
                  [this] { return has_work() && !(callers_may_drive() && waiting_callers_ > 0); });
    }
  }
  // Close the connections, so that peers which wait for us learn of the failure.
  if (!is_stopping_) unlocked(lock, [this] { close(); });
}

bool Engine::is_in_burst(Clock::time_point due) const {
  return due != kAtOnce && !traits_.has_spare_core &&
         pending_.size() >= pending_when_scheduled_ + kBurst;
}

// These do nothing while a thread is driving: it handles the pending work, and calls them again if
// it stops early.
void Engine::schedule_own_thread() {
  const bool is_urgent = traits_.has_spare_core || pending_.has_notifying();
  is_urgent ? schedule_own_thread_now() : schedule_own_thread_soon();
}

void Engine::schedule_own_thread_soon() {
  if (driver_ != Driver::kNobody || !has_work() || own_thread_due_) return;
  own_thread_due_ = Clock::now() + gather_time_;
  pending_when_scheduled_ = pending_.size();
  // If the thread already sleeps with a timeout, that is an earlier one, so a loop of quick calls
  // wakes nobody.
  if (!own_thread_has_timeout_) own_thread_scheduled_.notify_one();
}

void Engine::schedule_own_thread_now() {
  if (driver_ != Driver::kNobody || !has_work()) return;
  own_thread_due_ = kAtOnce;
  own_thread_scheduled_.notify_one();
}

bool Engine::pin(int core) {
  cpu_set_t cores{};
  if (core < CPU_SETSIZE) CPU_SET(core, &cores);
  return ::pthread_setaffinity_np(own_thread_.native_handle(), sizeof(cores), &cores) == 0;
}

// ---- Queries from other threads ----

QueueActivity Engine::activity() {
  const Lock lock(mutex_);
  return pending_.activity();
}

QueueUsage Engine::usage() {
  const Lock lock(mutex_);
  return pending_.log().usage();
}

bool Engine::is_unmatched(const Operation& operation) {
  const Lock lock(mutex_);
  return !operation.is_finished && !round_runner_.is_transferring();
}

std::string Engine::find_demand_by(const std::vector<int>& ranks) {
  const Lock lock(mutex_);
  for (const Demand& demand : demands_) {
    const std::vector<int> waiting = demand.ranks.known_ranks();
    if (std::ranges::find_first_of(waiting, ranks) != waiting.end()) return demand.name;
  }
  if (pending_.empty() && !failure_ && !seal_) {
    is_listening_ = true;
    schedule_own_thread_now();
  }
  return "";
}

// ---- Failures, departures and shutdown ----

void Engine::handle_fault(Lock& lock, const Error& fault) {
  if (fault.kind() == ErrorKind::kTransport) {
    changed_.wait_for(lock, Session::kRootCauseWait, [this] { return failure_ || departure_; });
  }
  // Blame a departure only for a connection that has ended or a later round. Any other fault is
  // our own, and must be reported, or other ranks would wait for ever.
  const bool has_ended = fault.kind() == ErrorKind::kTransport && fault.code() != ETIMEDOUT;
  const bool is_due_to_departure =
      departure_ && (has_ended || finished_rounds_ >= departure_->rounds);
  if (is_due_to_departure) return fail_locked(departure_->cause);
  // A rank that is leaving must still report a failed launch that it had agreed to.
  const bool breaks_promise = is_stopping_ && fault.kind() == ErrorKind::kSystem;
  if (failure_ && !breaks_promise) return fail_locked(*failure_);
  if (session_ != nullptr) {
    session_->report_failure(fault.what());
    // Another rank may have failed first, and all should name the same cause.
    changed_.wait_for(lock, Session::kRootCauseWait, [this] { return failure_.has_value(); });
  }
  fail_locked(Error(ErrorKind::kJobFailed, std::string("this rank ") + fault.what()));
}

void Engine::fail(const Error& cause) {
  const Lock lock(mutex_);
  fail_locked(cause);
}

void Engine::fail_after(std::uint64_t rounds, const Error& cause) {
  const Lock lock(mutex_);
  if (!departure_) departure_ = Departure{rounds, cause};
  departure_->rounds = std::min(departure_->rounds, rounds);
  round_runner_.note_departure(rounds, cause);
  apply_departure();
  changed_.notify_all();
}

void Engine::fail_unless_ending(const Error& cause) {
  const Lock lock(mutex_);
  if (!departure_) fail_locked(cause);
}

void Engine::fail_locked(const Error& cause) {
  if (!failure_) failure_ = cause;
  if (backend_) backend_->abort(cause);
  settle();
}

void Engine::apply_departure() {
  if (departure_ && finished_rounds_ >= departure_->rounds) fail_locked(departure_->cause);
}

// Call it after a change of driver or a failure. Operations fail only once no thread uses their
// buffers.
void Engine::settle() {
  if (failure_ && driver_ == Driver::kNobody) {
    report_interruption(pending_.oldest_awaited());
    round_runner_.abandon_round();
    demands_.clear();
    is_listening_ = false;
    if (const Recorder& recorder = round_runner_.recorder();
        !pending_.empty() && recorder.is_on()) {
      recorder.note_negotiated(pending_.all());
    }
    pending_.fail_all(*failure_);
    own_thread_due_.reset();
    own_thread_scheduled_.notify_one();
  }
  changed_.notify_all();
}

// After stop() the session may be gone, and the operation was not interrupted by another rank.
void Engine::report_interruption(const Operation* operation) {
  if (operation == nullptr || session_ == nullptr || is_stopping_) return;
  session_->report_interruption(describe(*operation));
}

void Engine::seal(const Error& refusal) {
  const Lock lock(mutex_);
  seal_ = refusal;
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

void RoundRunner::abandon_round() { gpu_executor_->cancel_reservation(); }

void RoundRunner::note_departure(std::uint64_t rounds, const Error& cause) {
  gpu_executor_->note_departure(rounds, cause);
}

void PendingOperations::fail_all(const Error& error) {
  unannounced_.clear();
  while (!all_.empty()) {
    Operation& operation = *all_.back();
    if (!operation.error) operation.error = error;
    finish(operation);
  }
}

const Operation* PendingOperations::oldest_awaited() const {
  const auto order = [](const Operation* each) {
    return std::pair(!each->is_awaited, each->ticket);
  };
  return all_.empty() ? nullptr : *std::ranges::min_element(all_, {}, order);
}

}  // namespace hvd
