// Tells the kernel's out-of-memory killer from anybody else who sends SIGKILL.
#pragma once

#include <cstdint>
#include <optional>

#include "common/deadline.h"

namespace hvd::launcher {

// Only root may read whom the kernel has killed. Everybody may read how many.
class OomWatch {
 public:
  // Call it regularly, from before the processes start.
  void look();
  bool has_just_killed();

 private:
  std::optional<std::int64_t> kills_;
  std::optional<Clock::time_point> last_kill_;
};

}  // namespace hvd::launcher
