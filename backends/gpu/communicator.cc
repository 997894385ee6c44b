#include "backends/gpu/communicator.h"

#include <fmt/core.h>

#include <future>
#include <utility>

#include "common/scope_exit.h"
#include "common/thread.h"

namespace hvd {
namespace {

using nccl::Result;
using Lock = std::unique_lock<std::mutex>;

// NCCL does not promise that an abort is safe during a call, so we wait this long first. A call
// that only queues work returns sooner, and a stuck one must not keep earlier kernels on the GPU.
constexpr std::chrono::milliseconds kStuckCallTime{200};
// By then the communicator has been aborted, so a launch that is stuck will queue nothing more.
constexpr std::chrono::seconds kAbandonLaunchTime{1};

Result submit(const nccl::Api& api, const NcclCall& call, nccl::Comm comm, cuda::Stream stream) {
  using enum NcclCall::Kind;
  const auto& [kind, input, output, count, type, op, peer] = call;
  switch (kind) {
    case kAllreduce:
      return api.allreduce(input, output, count, type, op, comm, stream);
    case kReduce:
      return api.reduce(input, output, count, type, op, peer, comm, stream);
    case kReducescatter:
      return api.reducescatter(input, output, count, type, op, comm, stream);
    case kAllgather:
      return api.allgather(input, output, count, type, comm, stream);
    case kBroadcast:
      return api.broadcast(input, output, count, type, peer, comm, stream);
    case kSend:
      return api.send(input, count, type, peer, comm, stream);
    case kReceive:
      break;
  }
  return api.receive(output, count, type, peer, comm, stream);
}

Result submit_group(const nccl::Api& api, const std::vector<NcclCall>& calls, nccl::Comm comm,
                    cuda::Stream stream) {
  Result result = api.group_start();
  if (result != Result::kSuccess) return result;
  for (const NcclCall& call : calls) {
    if (result == Result::kSuccess) result = submit(api, call, comm, stream);
  }
  const Result ended = api.group_end();
  return result == Result::kSuccess ? ended : result;
}

}  // namespace

// The state that an abandoned helper thread still needs.
struct Communicator::State {
  // Throws nothing, since NCCL's threads must be stopped even if the context has failed.
  auto enter_context() const {
    return ScopeExit([this, has_entered = driver.push_context(context) == cuda::kSuccess] {
      cuda::Context popped = nullptr;
      if (has_entered) driver.pop_context(&popped);
    });
  }

  void serve() {
    const auto current = enter_context();
    Lock lock(mutex);
    while (true) {
      changed.wait(lock, [this] { return job || is_stopping; });
      if (is_stopping) break;
      nccl::Comm used = comm;
      const bool is_set_up = used != nullptr;
      const Job running = std::exchange(job, nullptr);
      is_in_call = true;
      lock.unlock();
      const Result outcome = running(used);
      lock.lock();
      if (!is_set_up && outcome == Result::kSuccess) comm = used;
      is_in_call = false;
      result = outcome;
      changed.notify_all();
    }
    // Nobody has closed the communicator, for example because its set-up finished after we gave up.
    nccl::Comm unused = std::exchange(comm, nullptr);
    lock.unlock();
    if (unused != nullptr) api.abort(unused);
  }

  // Takes the handle away from the thread, and gives it to `end`.
  void close(Result (*end)(nccl::Comm)) {
    Lock lock(mutex);
    changed.wait_for(lock, kStuckCallTime, [this] { return !is_in_call; });
    nccl::Comm closing = std::exchange(comm, nullptr);
    is_stopping = true;
    changed.notify_all();
    lock.unlock();
    const auto current = enter_context();
    if (closing != nullptr) end(closing);
  }

  const nccl::Api api;
  const cuda::Api driver;
  const cuda::Context context;  // NOLINT(misc-misplaced-const)

  std::mutex mutex;  // Guards the members below.
  std::condition_variable changed;
  nccl::Comm comm = nullptr;
  Job job;
  std::optional<Result> result;
  bool is_in_call = false;
  bool is_stopping = false;
};

Communicator::Communicator(const nccl::Api& api, const Gpu& gpu, const nccl::UniqueId& id, int rank,
                           int size, const FirstError& failure)
    : rank_(rank),
      size_(size),
      failure_(&failure),
      state_(new State{.api = api, .driver = gpu.api(), .context = gpu.context()}) {
  start_thread("hvd-nccl-call", [state = state_] { state->serve(); }).detach();
  try {
    run([=](nccl::Comm& comm) { return api.init_rank(&comm, size, id, rank); },
        "connect through NCCL", {});
  } catch (...) {
    stop_thread();
    throw;
  }
}

Communicator::~Communicator() { stop_thread(); }

void Communicator::stop_thread() {
  const Lock lock(state_->mutex);
  state_->is_stopping = true;
  state_->changed.notify_all();
}

nccl::UniqueId Communicator::make_id(const nccl::Api& api, const Gpu& gpu) {
  const CurrentContext current = gpu.make_current();
  nccl::UniqueId id;
  const Result result = api.get_unique_id(&id);
  if (result == Result::kSuccess) return id;
  throw Error(ErrorKind::kSystem, "cannot start NCCL: " + api.describe(result));
}

void Communicator::launch(std::vector<NcclCall> calls, cuda::Stream stream) {
  if (calls.empty()) return;
  run([api = &state_->api, group = std::move(calls),
       stream](nccl::Comm& comm) { return submit_group(*api, group, comm, stream); },
      "run an NCCL operation", kAbandonLaunchTime);
}

void Communicator::run(Job job, const char* action, std::chrono::milliseconds wait_after_failure) {
  State& state = *state_;
  Lock lock(state.mutex);
  failure_->throw_if_raised();
  state.result.reset();
  state.job = std::move(job);
  state.changed.notify_all();
  const auto has_ended = [&] { return state.result || (state.is_stopping && !state.is_in_call); };
  while (!has_ended() && !failure_->is_raised()) {
    state.changed.wait_for(lock, WaitLimit::kCheckPeriod);
  }
  state.changed.wait_for(lock, wait_after_failure, has_ended);
  failure_->throw_if_raised();
  if (!state.result) throw Error(ErrorKind::kShutDown, "its communicator has been closed");
  if (state.result == Result::kSuccess) return;
  // This error may be caused by a peer's death, in which case a better explanation is on its way.
  const bool may_be_symptom =
      state.result == Result::kSystemError || state.result == Result::kRemoteError;
  throw Error(may_be_symptom ? ErrorKind::kTransport : ErrorKind::kSystem,
              fmt::format("cannot {}: {}", action, state.api.describe(*state.result)));
}

std::optional<std::string> Communicator::find_async_error() {
  const Lock lock(state_->mutex);
  if (state_->is_in_call || state_->comm == nullptr) return std::nullopt;
  Result error = Result::kSuccess;
  state_->api.get_async_error(state_->comm, &error);
  return error == Result::kSuccess ? std::nullopt : std::optional(state_->api.describe(error));
}

std::function<void()> Communicator::prepare_abort() {
  return [state = state_] { state->close(state->api.abort); };
}

std::function<void()> Communicator::prepare_destroy() {
  return [state = state_] { state->close(state->api.destroy); };
}

namespace {

// We poll, since NCCL has no callback for errors.
constexpr std::chrono::milliseconds kWatchPeriod{100};
// Closing may wait for other members on the host, which may be dead or not leaving. An abort has
// stopped the kernels long before this limit.
constexpr std::chrono::seconds kCloseLimit{5};

}  // namespace

Communicators::Communicators(Report report, std::chrono::seconds root_cause_wait)
    : report_(std::move(report)), root_cause_wait_(root_cause_wait) {}

Communicators::~Communicators() {
  {
    const Lock lock(mutex_);
    is_stopping_ = true;
    changed_.notify_all();
  }
  if (watcher_.joinable()) watcher_.join();
  end(take(std::nullopt), true);
}

std::shared_ptr<Communicator> Communicators::connect(int owner, const nccl::Api& api,
                                                     const Gpu& gpu, const nccl::UniqueId& id,
                                                     int rank, int size) {
  auto communicator = std::make_shared<Communicator>(api, gpu, id, rank, size, failure_);
  const Lock lock(mutex_);
  failure_.throw_if_raised();
  by_owner_.emplace(owner, communicator);
  if (!watcher_.joinable()) watcher_ = start_thread("hvd-nccl", [this] { watch(); });
  return communicator;
}

void Communicators::abort(const Error& cause) {
  const Lock lock(mutex_);
  abort_locked(cause);
}

void Communicators::abort_locked(const Error& cause) {
  if (!failure_.is_raised()) abort_time_ = Clock::now() + kAbortDelay;
  failure_.raise(cause);
  changed_.notify_all();
}

void Communicators::close(std::optional<int> owner) { end(take(owner), failure_.is_raised()); }

// They are closed in parallel, since each may wait for a kernel of another.
void Communicators::end(const List& communicators, bool aborts) {
  if (communicators.empty()) return;
  if (failure_.is_raised()) std::this_thread::sleep_until(abort_time_);
  std::vector<std::future<void>> ends;
  for (const auto& each : communicators) {
    const auto task = std::make_shared<std::packaged_task<void()>>(
        aborts ? each->prepare_abort() : each->prepare_destroy());
    ends.push_back(task->get_future());
    start_thread("hvd-nccl-end", [task] { (*task)(); }).detach();
  }
  const Deadline limit = Deadline::after(kCloseLimit);
  for (const std::future<void>& end : ends) end.wait_until(limit.time());
}

void Communicators::watch() {
  Lock lock(mutex_);
  const auto is_over = [this] { return is_stopping_ || failure_.is_raised(); };
  List all;
  while (true) {
    const bool has_ended = changed_.wait_for(lock, kWatchPeriod, is_over);
    all.clear();
    for (const auto& [owner, communicator] : by_owner_) all.push_back(communicator);
    if (has_ended) break;
    lock.unlock();
    std::optional<std::string> error;
    for (auto each = all.begin(); each != all.end() && !error; ++each) {
      error = (*each)->find_async_error();
    }
    lock.lock();
    if (error) explain(lock, *error);
  }
  lock.unlock();
  if (failure_.is_raised()) end(all, true);
}

// A peer's death also shows as an NCCL error, and all ranks should report the same root cause.
void Communicators::explain(Lock& lock, const std::string& error) {
  const auto is_over = [this] { return is_stopping_ || failure_.is_raised(); };
  if (changed_.wait_for(lock, root_cause_wait_, is_over)) return;
  const std::string cause = "got an error from NCCL: " + error;
  lock.unlock();
  report_(cause);
  lock.lock();
  changed_.wait_for(lock, root_cause_wait_, is_over);
  abort_locked(Error(ErrorKind::kJobFailed, "this rank " + cause));
}

Communicators::List Communicators::take(std::optional<int> owner) {
  const Lock lock(mutex_);
  List taken;
  std::erase_if(by_owner_, [&](const auto& entry) {
    const bool is_chosen = entry.first == owner.value_or(entry.first);
    if (is_chosen) taken.push_back(entry.second);
    return is_chosen;
  });
  return taken;
}

}  // namespace hvd
