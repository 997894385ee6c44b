#include "runtime/gpu/watchdog.h"

#include <algorithm>
#include <vector>

#include "common/thread.h"
#include "common/variables.h"

namespace hvd {
namespace {

constexpr std::chrono::milliseconds kPeriod{100};

}  // namespace

GpuWatchdog::~GpuWatchdog() {
  {
    const Lock lock(mutex_);
    is_stopping_ = true;
    changed_.notify_one();
  }
  if (thread_.joinable()) thread_.join();
}

void GpuWatchdog::watch(int process_set, Wait wait, std::shared_ptr<GpuLaunch> launch) {
  const Lock lock(mutex_);
  const bool is_message = process_set == kMessages;
  Queue& queue =
      queues_[{process_set, is_message ? (2 * wait.peer) + (wait.kind == "SEND" ? 1 : 0) : 0}];
  while (!queue.unfinished.empty() && queue.unfinished.front().launch->is_sound) pop(queue);
  wait.ticket = ++launch_count_;
  // The two ends of a message are reported separately, so its key must be unique across ranks.
  wait.key = is_message ? (wait.ticket * kMaxRanks) + rank_
                        : queue.finished_count + queue.unfinished.size() + 1;
  queue.unfinished.push_back({std::move(wait), std::move(launch)});
  if (!thread_.joinable()) thread_ = start_thread("hvd-gpu-watch", [this] { run(); });
  if (std::exchange(is_idle_, false)) changed_.notify_one();
}

void GpuWatchdog::forget(int process_set) {
  const Lock lock(mutex_);
  queues_.erase({process_set, 0});
}

Activity GpuWatchdog::activity() {
  const Lock lock(mutex_);
  Activity activity;
  for (const auto& [id, queue] : queues_) {
    const bool is_message = id.first == kMessages;
    // Messages come first, and share one entry.
    if (!is_message || activity.empty()) {
      activity.push_back({.is_pairwise = is_message,
                          .is_on_gpu = true,
                          .process_set = std::max(id.first, 0),
                          .finished_count = queue.finished_count});
    }
    if (queue.unfinished.empty()) continue;
    QueueActivity& entry = activity.back();
    Wait& wait = entry.waits.emplace_back(queue.unfinished.front().wait);
    if (!queue.has_started) wait.stage = Wait::Stage::kQueued;
    // The ticket changes when it starts, so that its age counts from when the GPU reached it.
    wait.ticket = (2 * wait.ticket) + (queue.has_started ? 1 : 0);
    entry.is_blocked |= queue.has_started;
  }
  return activity;
}

void GpuWatchdog::run() try {
  Lock lock(mutex_);
  while (!changed_.wait_for(lock, kPeriod, [this] { return is_stopping_; })) {
    std::vector<QueueId> busy;
    for (const auto& [id, queue] : queues_) {
      if (!queue.unfinished.empty()) busy.push_back(id);
    }
    is_idle_ = busy.empty();
    changed_.wait(lock, [this] { return !is_idle_ || is_stopping_; });
    for (const QueueId& id : busy) update(lock, id);
  }
} catch (const Error& fault) {
  on_fault_(fault);
}

void GpuWatchdog::update(Lock& lock, QueueId id) {
  const auto first = [&]() -> std::shared_ptr<GpuLaunch> {
    const auto found = queues_.find(id);
    if (found == queues_.end() || found->second.unfinished.empty()) return nullptr;
    return found->second.unfinished.front().launch;
  };
  while (const auto launch = first()) {
    lock.unlock();
    if (launch->gpu() != nullptr) launch->gpu()->ignore_captures();
    const bool has_finished = launch->has_finished();
    const bool has_started = has_finished || launch->has_started();
    lock.lock();
    if (first() != launch) return;
    Queue& queue = queues_.at(id);
    queue.has_started = has_started;
    if (!has_finished) return;
    pop(queue);
  }
}

void GpuWatchdog::pop(Queue& queue) {
  queue.unfinished.pop_front();
  ++queue.finished_count;
  queue.has_started = false;
}

}  // namespace hvd
