// Writes the timeline on a thread of its own, so that a slow disk delays no heartbeat.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "common/log.h"
#include "rendezvous/timeline/trace_file.h"

namespace hvd {

struct TimelineRequest {
  enum class Action : std::uint8_t {
    kStart,  // Does nothing if the path is being written. Another path closes the present file.
    // For HOROVOD_TIMELINE. Only the first init starts it, so that no reset empties it.
    kStartOnce,
    kStop,
    kFlush,
    kLast = kFlush,
  };

  Action action = Action::kFlush;
  std::string path;
  bool marks_cycles = false;
};

// It outlives generations. Any thread may call it, and only flush() and the destructor wait for the
// disk. A file that cannot be written is logged, and ends only the recording.
class TimelineWriter {
 public:
  explicit TimelineWriter(Log log) : log_(std::move(log)) {}
  TimelineWriter(const TimelineWriter&) = delete;
  TimelineWriter& operator=(const TimelineWriter&) = delete;
  ~TimelineWriter();

  bool is_on() const;
  bool marks_cycles() const;
  // Whether the request would open or close a file.
  bool is_changed_by(const TimelineRequest& request) const;

  // `on_done` runs when that and all earlier work is on disk: on the writer's thread, or at once.
  void apply(const TimelineRequest& request, std::function<void()> on_done = nullptr);
  // If the disk is too far behind, it drops the events, and marks that in the file.
  void add(const TimelineSource& source, TimelineBatch batch);
  void mark_init(int size);
  void flush();

 private:
  using Lock = std::unique_lock<std::mutex>;
  struct Task {
    std::function<void()> run;
    std::size_t bytes = 0;
    std::uint64_t recording = 0;
  };

  bool is_changed_by(const TimelineRequest& request, const Lock& lock) const;
  void enqueue(std::function<void()> run, std::size_t bytes = 0);
  void work();

  const Log log_;

  mutable std::mutex mutex_;  // Guards the members down to the thread.
  std::condition_variable changed_;
  std::deque<Task> tasks_;  // The first one may be running.
  std::size_t queued_bytes_ = 0;
  std::uint64_t recording_ = 0;  // Counts the files.
  std::optional<std::string> path_;
  bool has_started_once_ = false;
  bool marks_cycles_ = false;
  bool is_stopping_ = false;
  std::uint64_t unmarked_drops_ = 0;
  std::thread thread_;  // Started with the first file.

  // Only the thread uses these.
  std::optional<TraceFile> file_;
  bool has_warned_ = false;
};

}  // namespace hvd
