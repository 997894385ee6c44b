// A timeline file in Chrome's trace format. Each operation is a process there, and each rank one of
// its threads.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "common/descriptor.h"
#include "rendezvous/timeline/events.h"

namespace hvd {

// The process that recorded a batch. Its rank may change, so that is part of the batch.
struct TimelineSource {
  int worker = 0;
  std::string host;
};

// The file is valid JSON after every write. The methods throw an Error if they cannot write, and
// leave it valid then too.
class TraceFile {
 public:
  // Truncates the file. `origin` is the timestamp that becomes 0.
  TraceFile(std::string path, std::uint64_t origin);

  void add(const TimelineSource& source, const TimelineBatch& batch);
  // Marks that a generation of `size` ranks has formed.
  void mark_init(std::uint64_t time, int size);

 private:
  struct Track {
    std::uint64_t tid = 0;
    std::int64_t last_time = 0;
    bool is_negotiating = false;
  };
  struct Row {
    std::uint64_t pid = 0;
    std::map<std::pair<int, int>, Track> tracks;  // By worker and rank.
  };

  void draw(const TimelineSource& source, int rank, const TimelineEvent& event, std::int64_t time);
  std::pair<std::uint64_t, Track*> find_track(const std::string& name, const TimelineSource& source,
                                              int rank);
  void forget_old_rows();
  std::int64_t since_origin(std::uint64_t time) const;
  void append(std::string_view element);
  void flush();

  std::string path_;
  Descriptor file_;
  std::uint64_t origin_;
  std::string unwritten_ = "[";
  off_t end_ = 0;  // Where the closing bracket begins.
  bool is_empty_ = true;

  // The rows that were used since, and before, the last call of forget_old_rows().
  std::unordered_map<std::string, Row> rows_;
  std::unordered_map<std::string, Row> old_rows_;
  std::size_t track_count_ = 0;  // Of `rows_`.
  std::uint64_t last_id_ = 0;    // Processes and threads share their numbers, as in Linux.
  std::int64_t latest_time_ = 0;
};

}  // namespace hvd
