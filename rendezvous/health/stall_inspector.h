// Decides when operations have waited long enough to be reported, and writes the stall report.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "rendezvous/health/wait_table.h"

namespace hvd {

struct StallReport {
  std::string text;
  // Both are set only if the job is to be shut down.
  std::string cause;
  std::vector<int> culprits;  // The missing ranks that are not waiting for anything.
};

class StallInspector {
 public:
  explicit StallInspector(const Limits& limits);

  // Call it after each WaitTable::advance().
  std::optional<StallReport> inspect(const WaitTable& table);

 private:
  Clock::duration warning_time_;  // Zero means never, here and below.
  Clock::duration shutdown_time_;
  Clock::duration deadlock_time_;
  Clock::duration next_warning_{};
  bool has_named_deadlock_ = false;
};

// Describes a deadlock and its likely cause. Empty unless all ranks have been blocked for `time`.
std::string explain_deadlock(const WaitTable& table, Clock::duration time);

// Takes each rank's stacks. Ranks with the same are grouped, so that an odd one stands out.
std::string list_stacks(const std::map<int, std::string>& stacks);

}  // namespace hvd
