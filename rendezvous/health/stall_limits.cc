#include "rendezvous/health/stall_limits.h"

#include <fmt/core.h>

#include <algorithm>
#include <limits>

#include "common/variables.h"

namespace hvd {

StallLimits StallLimits::read(const Environment& environment) {
  using namespace variables;
  using std::chrono::seconds;
  constexpr int kDefaultWarning = 60;
  constexpr int kDefaultDeadlock = 600;
  constexpr int kMost = std::numeric_limits<int>::max();

  if (environment.toggle(kNoStallCheck).value_or(false)) return {};
  const auto warning = environment.integer(kStallWarning, 0, kMost);
  const auto shutdown = environment.integer(kStallShutdown, 0, kMost);
  const auto deadlock = environment.integer(kDeadlockVariable, 0, kMost);
  StallLimits limits{seconds(std::max<std::int64_t>(warning.value_or(kDefaultWarning), 1))};
  if (shutdown == 0) return limits;
  if (shutdown && *shutdown < warning.value_or(0)) {
    limits.complaint = fmt::format("{}={} is ignored, since it is less than {}={}", kStallShutdown,
                                   *shutdown, kStallWarning, warning.value_or(0));
  } else {
    limits.shutdown = seconds(shutdown.value_or(0));
  }
  // A shutdown time of the user's own replaces the default for deadlocks, even if it is longer.
  limits.deadlock = seconds(deadlock.value_or(limits.shutdown.count() > 0 ? 0 : kDefaultDeadlock));
  return limits;
}

}  // namespace hvd
