// The times after which a stall is reported or ends the job. The launcher and the ranks read them.
#pragma once

#include <chrono>
#include <string>
#include <string_view>

#include "common/environment.h"

namespace hvd {

inline constexpr std::string_view kDeadlockVariable = "HOROVOD_DEADLOCK_SHUTDOWN_TIME_SECONDS";

// Zero means never.
struct StallLimits {
  // Throws an Error of kind kInvalidArgument that names the variable at fault.
  static StallLimits read(const Environment& environment);

  std::chrono::seconds warning{};
  std::chrono::seconds shutdown{};
  std::chrono::seconds deadlock{};
  std::string complaint;  // Set if a variable is ignored.
};

}  // namespace hvd
