#include "runtime/engine/point_to_point_queue.h"

#include <memory>
#include <utility>
#include <vector>

#include "common/scope_exit.h"
#include "runtime/engine/gpu_transfer.h"

namespace hvd {

PointToPointQueue::PointToPointQueue(const Group& everybody, bool allow_shared_memory,
                                     GpuContext& gpu, Timeline& timeline)
    : session_(everybody.session),
      rank_(everybody.rank),
      recorder_(timeline, 0, ""),
      backend_(everybody,
               {.allow_shared_memory = allow_shared_memory,
                .device_transport = [&gpu](Pipe& pipe, int peer, DeviceTransport::Promise promise) {
                  return std::make_unique<GpuTransfer>(gpu, pipe, peer, std::move(promise));
                }}) {}

PointToPointQueue::~PointToPointQueue() { stop(); }

void PointToPointQueue::submit(Operation& operation) {
  {
    const std::scoped_lock lock(mutex_);
    log_.note_submitted(operation);
  }
  operation.submitted_at = recorder_.is_on() ? Clock::now() : Clock::time_point();
  operation.moving_since = operation.submitted_at;
  try {
    Observer& observer = *this;
    backend_.submit(std::make_unique<TensorRequest>(operation, rank_, observer));
  } catch (const Error& error) {
    {
      const std::scoped_lock lock(mutex_);
      log_.note_finished(operation, false);
    }
    // An error of our own GPU leaves the job as it is.
    if (error.kind() != ErrorKind::kSystem) report_interruption(operation);
    throw;
  }
}

bool PointToPointQueue::wait(const Operation& operation, Deadline deadline) {
  std::unique_lock lock(mutex_);
  operation.is_awaited = true;
  const auto is_finished = [&] { return operation.is_finished; };
  log_.meter().begin_block();
  const ScopeExit end_block([this] { log_.meter().end_block(); });
  if (!deadline.is_never()) return finished_.wait_until(lock, deadline.time(), is_finished);
  finished_.wait(lock, is_finished);
  return true;
}

bool PointToPointQueue::poll(const Operation& operation) {
  const std::scoped_lock lock(mutex_);
  return operation.is_finished;
}

QueueActivity PointToPointQueue::activity() {
  QueueActivity activity;
  backend_.inspect([&](std::span<const Request* const> waiting) {
    std::vector<const Operation*> pending;
    for (const Request* request : waiting) pending.push_back(&operation_of(*request));
    const std::scoped_lock lock(mutex_);
    activity = log_.activity(pending);
  });
  activity.is_pairwise = true;
  return activity;
}

QueueUsage PointToPointQueue::usage() {
  const std::scoped_lock lock(mutex_);
  QueueUsage usage = log_.usage();
  usage.is_pairwise = true;
  return usage;
}

void PointToPointQueue::stop() {
  is_stopping_ = true;
  backend_.stop();
}

void PointToPointQueue::report_interruption(const Operation& operation) {
  if (session_ != nullptr && !is_stopping_) session_->report_interruption(describe(operation));
}

void PointToPointQueue::note_transfer(Operation& operation) {
  const std::scoped_lock lock(mutex_);
  if (std::exchange(operation.is_moving, true)) return;
  if (moving_count_++ == 0) log_.meter().begin_transfer();
  if (recorder_.is_on()) operation.moving_since = Clock::now();
}

void PointToPointQueue::finish(Operation& operation, const Error* error) {
  if (recorder_.is_on()) recorder_.note_message(operation, error == nullptr);
  const std::scoped_lock lock(mutex_);
  if (std::exchange(operation.is_moving, false) && --moving_count_ == 0)
    log_.meter().end_transfer();
  log_.note_finished(operation, error == nullptr);
  if (error != nullptr) {
    report_interruption(operation);
    operation.error = *error;
  }
  operation.mark_finished();
  finished_.notify_all();
}

}  // namespace hvd
