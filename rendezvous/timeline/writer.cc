#include "rendezvous/timeline/writer.h"

#include <fmt/core.h>

#include <utility>

#include "common/error.h"
#include "common/thread.h"
#include "common/wire.h"

namespace hvd {
namespace {

constexpr std::size_t kMaxQueuedBytes = std::size_t{64} << 20;
constexpr std::size_t kBytesOfATask = 256;

std::uint64_t count_events(std::string_view encoded) {
  std::uint64_t count = 0;
  for (WireReader reader(encoded); !reader.at_end(); reader.text()) ++count;
  return count;
}

}  // namespace

TimelineWriter::~TimelineWriter() {
  {
    const Lock lock(mutex_);
    is_stopping_ = true;
    changed_.notify_all();
  }
  if (thread_.joinable()) thread_.join();
}

bool TimelineWriter::is_on() const {
  const Lock lock(mutex_);
  return path_.has_value();
}

bool TimelineWriter::marks_cycles() const {
  const Lock lock(mutex_);
  return marks_cycles_;
}

bool TimelineWriter::is_changed_by(const TimelineRequest& request) const {
  return is_changed_by(request, Lock(mutex_));
}

bool TimelineWriter::is_changed_by(const TimelineRequest& request, const Lock& /*lock*/) const {
  using enum TimelineRequest::Action;
  if (request.action == kFlush) return false;
  if (request.action == kStop) return path_.has_value();
  return path_ != request.path && (request.action == kStart || !has_started_once_);
}

void TimelineWriter::apply(const TimelineRequest& request, std::function<void()> on_done) {
  using enum TimelineRequest::Action;
  Lock lock(mutex_);
  const bool is_change = is_changed_by(request, lock);
  if (is_change && request.action == kStop) {
    path_.reset();
    enqueue([this] { file_.reset(); });
  } else if (is_change) {
    if (!thread_.joinable()) thread_ = start_thread("hvd-timeline", [this] { work(); });
    path_ = request.path;
    marks_cycles_ = request.marks_cycles;
    ++recording_;
    enqueue([this, path = request.path, origin = to_timestamp(Clock::now())] {
      file_.emplace(path, origin);
    });
  }
  has_started_once_ |= request.action == kStartOnce;
  if (!on_done) return;
  if (!tasks_.empty()) return enqueue(std::move(on_done));
  lock.unlock();
  on_done();
}

void TimelineWriter::add(const TimelineSource& source, TimelineBatch batch) {
  const Lock lock(mutex_);
  if (!path_ || batch.empty()) return;
  if (queued_bytes_ >= kMaxQueuedBytes) {
    unmarked_drops_ += batch.dropped_count + count_events(batch.events);
    return;
  }
  const std::size_t bytes = batch.events.size() + kBytesOfATask;
  enqueue(
      [this, source, batch = std::move(batch)]() mutable {
        {
          const Lock held(mutex_);
          batch.dropped_count += std::exchange(unmarked_drops_, 0);
        }
        if (!file_) return;
        file_->add(source, batch);
        if (batch.dropped_count == 0 || std::exchange(has_warned_, true)) return;
        log_.write(LogLevel::kWarning,
                   "operations come faster than the timeline can be written, so it lacks some. "
                   "EVENTS_DROPPED marks where");
      },
      bytes);
}

void TimelineWriter::mark_init(int size) {
  const Lock lock(mutex_);
  if (!path_) return;
  enqueue([this, size, time = to_timestamp(Clock::now())] {
    if (file_) file_->mark_init(time, size);
  });
}

void TimelineWriter::flush() {
  Lock lock(mutex_);
  changed_.wait(lock, [this] { return tasks_.empty(); });
}

void TimelineWriter::enqueue(std::function<void()> run, std::size_t bytes) {
  tasks_.push_back({std::move(run), bytes, recording_});
  queued_bytes_ += bytes;
  changed_.notify_all();
}

void TimelineWriter::work() {
  Lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return !tasks_.empty() || is_stopping_; });
    if (tasks_.empty()) return;
    const Task task = std::move(tasks_.front());
    lock.unlock();
    bool has_failed = false;
    try {
      task.run();
    } catch (const std::exception& error) {
      log_.write(LogLevel::kError, fmt::format("{}; the job goes on without it", error.what()));
      file_.reset();
      has_failed = true;
    }
    lock.lock();
    if (has_failed && task.recording == recording_) path_.reset();
    queued_bytes_ -= task.bytes;
    tasks_.pop_front();
    changed_.notify_all();
  }
}

}  // namespace hvd
