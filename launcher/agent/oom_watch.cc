#include "launcher/agent/oom_watch.h"

#include <string>

#include "common/environment.h"
#include "launcher/system/descriptors.h"

namespace hvd::launcher {
namespace {

// A large process takes seconds to release its memory, and its exit is reported only after that.
constexpr std::chrono::seconds kLongestDeath{10};

std::optional<std::int64_t> count_kills() {
  constexpr std::string_view kLabel = "\noom_kill ";
  const std::string counters = read_file_or_nothing("/proc/vmstat");
  const std::size_t label = counters.find(kLabel);
  if (label == std::string::npos) return std::nullopt;
  const std::size_t start = label + kLabel.size();
  return parse_integer(counters.substr(start, counters.find('\n', start) - start));
}

}  // namespace

void OomWatch::look() {
  const auto kills = count_kills();
  if (kills_ && kills > kills_) last_kill_ = Clock::now();
  kills_ = kills;
}

bool OomWatch::has_just_killed() {
  look();
  return last_kill_ && Clock::now() < *last_kill_ + kLongestDeath;
}

}  // namespace hvd::launcher
