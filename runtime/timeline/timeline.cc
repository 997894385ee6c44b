#include "runtime/timeline/timeline.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <utility>

#include "common/error.h"

namespace hvd {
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
    if (!pen_ || pen_->file_.path() != path) pen_.emplace(Pen(path, marks_cycles));
  });
}

void Timeline::stop() {
  attempt([this] { pen_.reset(); });
}

void Timeline::write(const std::function<void(Pen&)>& draw) {
  attempt([&] {
    if (!pen_) return;
    draw(*pen_);
    pen_->file_.flush();
  });
}

void Timeline::attempt(const std::function<void()>& action) {
  const std::scoped_lock lock(mutex_);
  try {
    action();
  } catch (const Error& error) {
    log_.write(LogLevel::kError, fmt::format("{}; the job goes on without it", error.what()));
    pen_.reset();
  }
  is_on_ = pen_.has_value();
}

void Timeline::Pen::mark_cycle() {
  if (marks_cycles_) add(R"("ph":"i","name":"CYCLE_START","s":"g")", Clock::now());
}

void Timeline::Pen::open_negotiation(const std::string& row, Collective kind) {
  Row& state = find(row);
  if (std::exchange(state.is_negotiating, true)) return;
  add(fmt::format(R"("ph":"B","name":"NEGOTIATE_{}","pid":{})", name_of(kind), state.pid),
      Clock::now());
}

void Timeline::Pen::note_ready(const std::string& row, int rank) {
  add(fmt::format(R"("ph":"X","name":"{}","dur":0,"pid":{})", rank, find(row).pid), Clock::now());
}

void Timeline::Pen::close_negotiation(const std::string& row) {
  Row& state = find(row);
  if (!std::exchange(state.is_negotiating, false)) return;
  add(fmt::format(R"("ph":"E","pid":{})", state.pid), Clock::now());
}

void Timeline::Pen::add_transfer(const std::string& row, std::string_view operation,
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

Timeline::Pen::Row& Timeline::Pen::find(const std::string& row) {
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

void Timeline::Pen::add(std::string_view fields, Clock::time_point time) {
  add_element(fmt::format(R"({{{},"ts":{}}})", fields, in_microseconds(time - origin_)));
}

void Timeline::Pen::add_element(std::string_view element) {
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
