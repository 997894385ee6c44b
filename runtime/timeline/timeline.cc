#include "runtime/timeline/timeline.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <nlohmann/json.hpp>
#include <utility>

#include "common/error.h"

namespace hvd {
namespace {

constexpr std::string_view kClosing = "\n]\n";

}  // namespace

// Without O_NONBLOCK, a named pipe would block the rank.
TraceFile::TraceFile(std::string path)
    : path_(std::move(path)),
      file_(Descriptor::checked(
          ::open(path_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC | O_NONBLOCK, 0666),
          "write the timeline to " + path_)) {
  flush();
}

void TraceFile::add(std::string_view element) {
  unwritten_.append(std::exchange(is_empty_, false) ? "\n" : ",\n").append(element);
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

namespace {

// Bytes that are no UTF-8 become replacement characters.
std::string as_json(const std::string& text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::int64_t in_microseconds(std::chrono::nanoseconds time) {
  return std::chrono::floor<std::chrono::microseconds>(time).count();
}

}  // namespace

void Timeline::start(const std::string& path, bool marks_cycles) {
  attempt([&] {
    if (!writer_ || writer_->file_.path() != path) writer_.emplace(Writer(path, marks_cycles));
  });
}

void Timeline::stop() {
  attempt([this] { writer_.reset(); });
}

void Timeline::write(const std::function<void(Writer&)>& draw) {
  attempt([&] {
    if (!writer_) return;
    draw(*writer_);
    writer_->file_.flush();
  });
}

void Timeline::attempt(const std::function<void()>& action) {
  const std::scoped_lock lock(mutex_);
  try {
    action();
  } catch (const Error& error) {
    log_.write(LogLevel::kError, fmt::format("{}; the job goes on without it", error.what()));
    writer_.reset();
  }
  is_on_ = writer_.has_value();
}

void Timeline::Writer::mark_cycle() {
  if (marks_cycles_) add(R"("ph":"i","name":"CYCLE_START","s":"g")", Clock::now());
}

void Timeline::Writer::open_negotiation(const std::string& row, Collective kind) {
  Row& state = find(row);
  if (std::exchange(state.is_negotiating, true)) return;
  add(fmt::format(R"("ph":"B","name":"NEGOTIATE_{}","pid":{})", name_of(kind), state.pid),
      Clock::now());
}

void Timeline::Writer::note_ready(const std::string& row, int rank) {
  add(fmt::format(R"("ph":"X","name":"{}","dur":0,"pid":{})", rank, find(row).pid), Clock::now());
}

void Timeline::Writer::close_negotiation(const std::string& row) {
  Row& state = find(row);
  if (!std::exchange(state.is_negotiating, false)) return;
  add(fmt::format(R"("ph":"E","pid":{})", state.pid), Clock::now());
}

void Timeline::Writer::add_transfer(const std::string& row, std::string_view operation,
                                    std::string_view means, const TensorType& tensor,
                                    Clock::time_point start) {
  const std::uint64_t pid = find(row).pid;
  const Clock::time_point end = Clock::now();
  for (const std::string_view span : {operation, means}) {
    add(fmt::format(R"("ph":"B","name":"{}","pid":{})", span, pid), std::max(start, origin_));
  }
  add(fmt::format(R"("ph":"E","pid":{})", pid), end);
  add(fmt::format(R"("ph":"E","pid":{},"args":{{"dtype":"{}","shape":"[{}]"}})", pid,
                  name_of(tensor.type), fmt::join(tensor.shape, ", ")),
      end);
}

Timeline::Writer::Row& Timeline::Writer::find(const std::string& row) {
  const auto [entry, is_new] = rows_.try_emplace(row);
  if (!is_new) return entry->second;
  entry->second.pid = ++last_pid_;
  add_element(fmt::format(R"({{"name":"process_name","ph":"M","pid":{},"args":{{"name":{}}}}})",
                          last_pid_, as_json(row)));
  add_element(fmt::format(
      R"({{"name":"process_sort_index","ph":"M","pid":{0},"args":{{"sort_index":{0}}}}})",
      last_pid_));
  return entry->second;
}

void Timeline::Writer::add(std::string_view fields, Clock::time_point time) {
  add_element(fmt::format(R"({{{},"ts":{}}})", fields, in_microseconds(time - origin_)));
}

void Timeline::Writer::add_element(std::string_view element) {
  if (file_.is_empty()) {
    const auto epoch_time =
        std::chrono::system_clock::now().time_since_epoch() - (Clock::now() - origin_);
    file_.add(fmt::format(R"({{"name":"process_name","ph":"M","pid":0,)"
                          R"("args":{{"start_time_since_epoch_in_micros":{}}}}})",
                          in_microseconds(epoch_time)));
  }
  file_.add(element);
}

}  // namespace hvd
