#include "rendezvous/timeline/trace_file.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "common/error.h"

namespace hvd {
namespace {

constexpr std::string_view kClosing = "\n]\n";
constexpr std::size_t kWriteBytes = std::size_t{1} << 20;
// Every unnamed operation has a new row, so old ones must be forgotten. If such a row returns, it
// starts again under the same name.
constexpr std::size_t kMaxTracks = std::size_t{1} << 17;

// Bytes that are no UTF-8 become replacement characters.
std::string as_json(const std::string& text) {
  const auto is_plain = [](char byte) {
    return byte >= ' ' && byte <= '~' && byte != '"' && byte != '\\';
  };
  if (std::ranges::all_of(text, is_plain)) return '"' + text + '"';
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace

// Without O_NONBLOCK, a named pipe would block the writer.
TraceFile::TraceFile(std::string path, std::uint64_t origin)
    : path_(std::move(path)),
      file_(Descriptor::checked(
          ::open(path_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC | O_NONBLOCK, 0666),
          "write the timeline to " + path_)),
      origin_(origin) {
  flush();
}

void TraceFile::add(const TimelineSource& source, const TimelineBatch& batch) {
  for (const TimelineEvent& event : decode_events(batch.events)) {
    draw(source, batch.rank, event, since_origin(event.time + batch.clock_offset));
    if (unwritten_.size() >= kWriteBytes) flush();
  }
  if (batch.dropped_count > 0) {
    append(fmt::format(
        R"({{"ph":"i","name":"EVENTS_DROPPED","s":"g","ts":{},"args":{{"rank":{},"count":{}}}}})",
        latest_time_, batch.rank, batch.dropped_count));
  }
  flush();
}

void TraceFile::mark_init(std::uint64_t time, int size) {
  append(fmt::format(R"({{"ph":"i","name":"INIT","s":"g","ts":{},"args":{{"size":{}}}}})",
                     since_origin(time), size));
  flush();
}

void TraceFile::draw(const TimelineSource& source, int rank, const TimelineEvent& event,
                     std::int64_t time) {
  using enum TimelineEvent::Kind;
  latest_time_ = std::max(latest_time_, time);
  if (event.kind == kCycle) {
    return append(fmt::format(R"({{"ph":"i","name":"CYCLE_START","s":"g","ts":{}}})", time));
  }
  const auto [pid, track] = find_track(event.row, source, rank);
  // A track's time never runs back, though its clock offset changes and messages may overlap.
  const auto put = [this, pid = pid, track = track](std::string_view fields, std::int64_t at) {
    track->last_time = std::max(track->last_time, at);
    append(fmt::format(R"({{{},"pid":{},"tid":{},"ts":{}}})", fields, pid, track->tid,
                       track->last_time));
  };
  const auto begin = [&](const std::string& name) {
    put(R"("ph":"B","name":)" + as_json(name), time);
  };
  constexpr std::string_view kEndFields = R"("ph":"E")";
  if (event.kind == kTick) return put(R"("ph":"X","dur":0,"name":)" + as_json(event.name), time);

  // One end of a negotiation is missing if it was dropped, or lies outside the recording.
  if (event.kind == kEnd && !track->is_negotiating) begin(event.name);
  if (event.kind == kEnd || track->is_negotiating) put(kEndFields, time);
  track->is_negotiating = event.kind == kBegin;
  if (event.kind == kEnd) return;
  begin(event.name);
  if (event.kind == kBegin) return;

  const auto end = static_cast<std::int64_t>(time + event.duration);
  if (!event.means.empty()) {
    begin(event.means);
    put(kEndFields, end);
  }
  put(fmt::format(R"("ph":"E","args":{{"dtype":{},"shape":{}}})", as_json(event.type),
                  as_json(event.shape)),
      end);
}

std::pair<std::uint64_t, TraceFile::Track*> TraceFile::find_track(const std::string& name,
                                                                  const TimelineSource& source,
                                                                  int rank) {
  if (track_count_ >= kMaxTracks) forget_old_rows();
  const auto [entry, is_new_row] = rows_.try_emplace(name);
  Row& row = entry->second;
  if (auto old = is_new_row ? old_rows_.extract(name) : decltype(rows_)::node_type()) {
    row = std::move(old.mapped());
    track_count_ += row.tracks.size();
  } else if (is_new_row) {
    row.pid = ++last_id_;
    append(fmt::format(R"({{"name":"process_name","ph":"M","pid":{},"args":{{"name":{}}}}})",
                       row.pid, as_json(name)));
    append(fmt::format(
        R"({{"name":"process_sort_index","ph":"M","pid":{0},"args":{{"sort_index":{0}}}}})",
        row.pid));
  }
  Track& track = row.tracks[{source.worker, rank}];
  if (track.tid == 0) {
    track.tid = ++last_id_;
    ++track_count_;
    append(
        fmt::format(R"({{"name":"thread_name","ph":"M","pid":{},"tid":{},"args":{{"name":{}}}}})",
                    row.pid, track.tid, as_json(fmt::format("rank {} on {}", rank, source.host))));
    append(fmt::format(
        R"({{"name":"thread_sort_index","ph":"M","pid":{},"tid":{},"args":{{"sort_index":{}}}}})",
        row.pid, track.tid, rank));
  }
  return {row.pid, &track};
}

void TraceFile::forget_old_rows() {
  old_rows_ = std::exchange(rows_, {});
  track_count_ = 0;
}

std::int64_t TraceFile::since_origin(std::uint64_t time) const {
  return std::max<std::int64_t>(static_cast<std::int64_t>(time - origin_), 0);
}

void TraceFile::append(std::string_view element) {
  if (std::exchange(is_empty_, false)) {
    const auto epoch_time = std::chrono::floor<std::chrono::microseconds>(
        std::chrono::system_clock::now().time_since_epoch());
    unwritten_ += fmt::format(
        "\n"
        R"({{"name":"process_name","ph":"M","pid":0,"args":{{"start_time_since_epoch_in_micros":{}}}}})",
        epoch_time.count() - since_origin(to_timestamp(Clock::now())));
  }
  unwritten_.append(",\n").append(element);
}

// One write replaces the closing bracket by the new elements and a new bracket.
void TraceFile::flush() {
  if (unwritten_.empty()) return;
  const off_t added = std::ssize(unwritten_);
  unwritten_.append(kClosing);
  errno = ENOSPC;  // A short write sets no errno.
  if (::pwrite(file_.get(), unwritten_.data(), unwritten_.size(), end_) != std::ssize(unwritten_)) {
    const int code = errno;
    if (end_ > 0 && ::ftruncate(file_.get(), end_ + std::ssize(kClosing)) == 0) {
      [[maybe_unused]] const ssize_t count =
          ::pwrite(file_.get(), kClosing.data(), kClosing.size(), end_);
    }
    throw system_error("write the timeline to " + path_, code);
  }
  end_ += added;
  unwritten_.clear();
}

}  // namespace hvd
