// The timeline of one rank, in Chrome's trace format: a row for each tensor, with spans on it.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>

#include "common/deadline.h"
#include "common/descriptor.h"
#include "common/log.h"
#include "runtime/negotiation/operation.h"

namespace hvd {

// A JSON array that grows on disk, and is whole after every write, so that a crash leaves it valid.
class TraceFile {
 public:
  // Truncates the file. This and flush() throw an Error on failure, and leave the file valid.
  explicit TraceFile(std::string path);

  const std::string& path() const { return path_; }
  bool is_empty() const { return is_empty_; }

  void add(std::string_view element);
  void flush();

 private:
  std::string path_;
  Descriptor file_;
  std::string unwritten_ = "[";
  off_t end_ = 0;  // Where the closing bracket begins.
  bool is_empty_ = true;
};

// Any thread may call it. A file that cannot be written is logged, and ends only the recording.
class Timeline {
 public:
  // Adds events to the timeline during one write().
  class Writer {
   public:
    void mark_cycle();
    // It does nothing if the row's negotiation is open already.
    void open_negotiation(const std::string& row, Collective kind);
    void note_ready(const std::string& row, int rank);
    void close_negotiation(const std::string& row);
    // Adds a span from `start` until now. `means` names the inner span, which shows the backend.
    void add_transfer(const std::string& row, std::string_view operation, std::string_view means,
                      const TensorType& tensor, Clock::time_point start);
    // Frees the row of a name that will not repeat soon.
    void forget(const std::string& row) { rows_.erase(row); }

   private:
    friend class Timeline;
    struct Row {
      std::uint64_t pid = 0;
      bool is_negotiating = false;
    };

    Writer(std::string path, bool marks_cycles)
        : file_(std::move(path)), marks_cycles_(marks_cycles) {}
    Row& find(const std::string& row);
    void add(std::string_view fields, Clock::time_point time);
    void add_element(std::string_view element);

    TraceFile file_;
    bool marks_cycles_;
    Clock::time_point origin_ = Clock::now();
    std::unordered_map<std::string, Row> rows_;
    std::uint64_t last_pid_ = 0;
  };

  explicit Timeline(Log log) : log_(std::move(log)) {}

  bool is_on() const { return is_on_.load(std::memory_order_relaxed); }

  // Does nothing if `path` is already being written. A different path closes the current file.
  void start(const std::string& path, bool marks_cycles);
  void stop();

  // Calls `draw` if the timeline is on, and then writes.
  void write(const std::function<void(Writer&)>& draw);

 private:
  void attempt(const std::function<void()>& action);

  Log log_;
  std::atomic<bool> is_on_ = false;
  std::mutex mutex_;
  std::optional<Writer> writer_;
};

}  // namespace hvd
