#include "backends/gpu/communicator.h"

#include <fmt/core.h>

#include <condition_variable>
#include <memory>
#include <thread>

#include "common/patience.h"
#include "common/thread.h"

namespace hvd {
namespace {

using nccl::Result;

// A launch is ready within microseconds, unless NCCL first has to connect to a peer.
constexpr std::chrono::microseconds kSpinTime{200};
constexpr std::chrono::microseconds kNap{200};
// A call that is only queueing work has returned by then.
constexpr std::chrono::milliseconds kStuckCallTime{200};
// A non-blocking one is stuck only if the stream's queue is full, but is less safe to abort.
constexpr std::chrono::milliseconds kFullQueueTime{2000};

// Runs `action` in the GPU's context, without an owner that would have to outlive it.
std::function<void()> in_context(const Gpu& gpu, std::function<void()> action) {
  return [driver = gpu.api(), context = gpu.context(), run = std::move(action)] {
    // Even a context that has failed must not keep NCCL's threads running.
    const bool has_entered = driver.push_context(context) == cuda::kSuccess;
    run();
    cuda::Context popped = nullptr;
    if (has_entered) driver.pop_context(&popped);
  };
}

struct Attempt {
  std::mutex mutex;
  std::condition_variable finished;
  std::optional<Result> result;
  nccl::Comm comm = nullptr;
  bool is_abandoned = false;
};

Result init_on_a_thread(const nccl::Api& api, const Gpu& gpu, const nccl::UniqueId& id, int rank,
                        int size, const FirstError& failure, nccl::Comm& made) {
  const auto attempt = std::make_shared<Attempt>();
  start_thread("hvd-nccl-init",
               in_context(gpu,
                          [=] {
                            nccl::Comm comm = nullptr;
                            const Result result = api.init_rank(&comm, size, id, rank);
                            const std::scoped_lock lock(attempt->mutex);
                            attempt->result = result;
                            attempt->comm = result == Result::kSuccess ? comm : nullptr;
                            if (attempt->is_abandoned && attempt->comm != nullptr) api.abort(comm);
                            attempt->finished.notify_one();
                          }))
      .detach();
  std::unique_lock lock(attempt->mutex);
  while (!attempt->result) {
    attempt->is_abandoned = failure.is_raised();
    if (attempt->is_abandoned) failure.throw_if_raised();
    attempt->finished.wait_for(lock, Patience::kCheckPeriod);
  }
  made = attempt->comm;
  return *attempt->result;
}

}  // namespace

Communicator::Communicator(const nccl::Api& api, Gpu& gpu, const nccl::UniqueId& id, int rank,
                           int size, const FirstError& failure)
    : api_(api),
      gpu_(&gpu),
      rank_(rank),
      size_(size),
      failure_(&failure),
      is_blocking_(api.init_rank_config == nullptr) {
  constexpr const char* kAction = "connect through NCCL";
  const CurrentContext current = gpu.make_current();
  nccl::Comm comm = nullptr;
  nccl::Config config;
  const Result result = is_blocking_ ? init_on_a_thread(api, gpu, id, rank, size, failure, comm)
                                     : api.init_rank_config(&comm, size, id, rank, &config);
  if (is_error(result)) fail(result, kAction);
  comm_ = comm;
  try {
    await_readiness(kAction);
  } catch (...) {
    abort();
    throw;
  }
}

nccl::UniqueId Communicator::make_id(const nccl::Api& api, const Gpu& gpu) {
  const CurrentContext current = gpu.make_current();
  nccl::UniqueId id;
  const Result result = api.get_unique_id(&id);
  if (result == Result::kSuccess) return id;
  throw Error(ErrorKind::kSystem, "cannot start NCCL: " + api.describe(result));
}

bool Communicator::is_error(Result result) {
  return result != Result::kSuccess && result != Result::kInProgress;
}

void Communicator::launch(const Calls& calls) {
  constexpr const char* kAction = "run an NCCL operation";
  const CurrentContext current = gpu_->make_current();
  {
    const std::scoped_lock lock(mutex_);
    failure_->throw_if_raised();
    if (comm_ == nullptr) throw Error(ErrorKind::kShutDown, "its communicator has been closed");
    if (const Result opened = api_.group_start(); is_error(opened)) fail(opened, kAction);
    const Result queued = calls(comm_, gpu_->stream());
    const Result closed = api_.group_end();
    if (is_error(queued) || is_error(closed)) fail(is_error(queued) ? queued : closed, kAction);
  }
  await_readiness(kAction);
}

// Until then the work is not in the stream, and an event that we recorded would come before it.
void Communicator::await_readiness(const char* action) {
  const Deadline spin = Deadline::after(kSpinTime);
  while (!failure_->is_raised()) {
    if (is_blocking_) return;
    std::unique_lock lock(mutex_);
    if (comm_ == nullptr) break;
    Result state = Result::kSuccess;
    if (const Result asked = api_.get_async_error(comm_, &state); is_error(asked)) state = asked;
    if (state == Result::kSuccess) return;
    if (is_error(state)) fail(state, action);
    lock.unlock();
    spin.has_passed() ? std::this_thread::sleep_for(kNap) : std::this_thread::yield();
  }
  abort();  // So that nothing is queued after we have thrown.
  failure_->throw_if_raised();
}

// An error that a peer's death would cause may have a better explanation on its way.
void Communicator::fail(Result result, const char* action) const {
  failure_->throw_if_raised();
  const bool may_be_symptom = result == Result::kSystemError || result == Result::kRemoteError;
  throw Error(may_be_symptom ? ErrorKind::kTransport : ErrorKind::kSystem,
              fmt::format("cannot {}: {}", action, api_.describe(result)));
}

std::optional<std::string> Communicator::find_async_error() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || comm_ == nullptr) return std::nullopt;
  Result state = Result::kSuccess;
  api_.get_async_error(comm_, &state);
  return is_error(state) ? std::optional(api_.describe(state)) : std::nullopt;
}

void Communicator::abort() {
  std::unique_lock lock(mutex_, std::defer_lock);
  const Deadline limit = Deadline::after(is_blocking_ ? kStuckCallTime : kFullQueueTime);
  while (!lock.try_lock() && !limit.has_passed()) std::this_thread::sleep_for(kNap);
  if (nccl::Comm comm = comm_.exchange(nullptr)) in_context(*gpu_, [&] { api_.abort(comm); })();
}

std::function<void()> Communicator::retire() {
  const std::scoped_lock lock(mutex_);
  return in_context(*gpu_, [destroy = api_.destroy, comm = comm_.exchange(nullptr)] {
    if (comm != nullptr) destroy(comm);
  });
}

}  // namespace hvd
