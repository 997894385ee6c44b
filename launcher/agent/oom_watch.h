// Tells whether a SIGKILL came from the kernel's out-of-memory killer.
#pragma once

#include <cstdint>
#include <optional>

#include "common/deadline.h"

namespace hvd::launcher {

// Only root can read which process the kernel killed, so this watches the public count of kills.
class OomWatch {
 public:
  // Call it before the processes start, and then regularly.
  void look();
  bool has_just_killed();

 private:
  std::optional<std::int64_t> kills_;
  std::optional<Clock::time_point> last_kill_;
};

}  // namespace hvd::launcher
