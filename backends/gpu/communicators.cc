#include "backends/gpu/communicators.h"

#include <future>
#include <utility>

#include "common/thread.h"

namespace hvd {
namespace {

// We poll, since NCCL has no callback for errors.
constexpr std::chrono::milliseconds kWatchPeriod{100};
// Closing may wait for other members on the host, which may be dead or not leaving. An abort has
// stopped the kernels long before this limit.
constexpr std::chrono::seconds kCloseLimit{5};

}  // namespace

Communicators::Communicators(Report report, std::chrono::seconds verdict_limit)
    : report_(std::move(report)), verdict_limit_(verdict_limit) {}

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
  if (changed_.wait_for(lock, verdict_limit_, is_over)) return;
  const std::string cause = "got an error from NCCL: " + error;
  lock.unlock();
  report_(cause);
  lock.lock();
  changed_.wait_for(lock, verdict_limit_, is_over);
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
