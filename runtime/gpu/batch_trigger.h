// Decides when asynchronous GPU operations stop waiting for others to be fused with. It has no
// clock and does no I/O.
//
// A launch takes the host no time, so nothing would gather behind it by itself. But training steps
// repeat: what ended a burst of operations in the last step will end one in this step too.
#pragma once

#include <cstddef>
#include <optional>
#include <unordered_set>

#include "common/deadline.h"
#include "runtime/operation.h"

namespace hvd {

class BatchTrigger {
 public:
  // From here on, two more passes over a tensor cost more than a launch of its own.
  static constexpr std::size_t kWorthALaunch = std::size_t{8} << 20;

  // Returns whether all that has gathered, with this operation, should start at once.
  bool note_submitted(const Operation& operation, Clock::time_point now);
  void note_awaited();
  // What has gathered is on its way.
  void note_announced() { gathered_bytes_ = 0; }

 private:
  void learn(bool has_burst_ended);

  std::unordered_set<std::size_t> burst_ends_;
  std::optional<std::size_t> last_key_;
  Clock::time_point last_time_;
  std::size_t unnamed_count_ = 0;  // Since the last wait.
  std::size_t gathered_bytes_ = 0;
};

}  // namespace hvd
