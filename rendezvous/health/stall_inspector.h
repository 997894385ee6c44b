// Decides when operations have waited long enough to be reported, and words the report.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "rendezvous/health/wait_table.h"
#include "rendezvous/messages.h"

namespace hvd {

struct StallReport {
  std::string text;
  // Both are set only if the job is to be shut down.
  std::string cause;
  std::vector<int> culprits;  // Those who are missing and wait for nothing themselves.
};

class StallInspector {
 public:
  explicit StallInspector(const Limits& limits);

  // Call it after each advance of the table.
  std::optional<StallReport> inspect(const WaitTable& table);

 private:
  Clock::duration warning_time_;  // Zero means never, as for the next.
  Clock::duration shutdown_time_;
  Clock::duration next_warning_{};
  bool has_named_deadlock_ = false;
};

// Says that nothing can match, and what the cause may be. Empty unless that has been so for `time`.
std::string explain_deadlock(const WaitTable& table, Clock::duration time);

}  // namespace hvd
