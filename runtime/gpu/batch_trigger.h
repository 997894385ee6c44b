// Decides when asynchronous GPU operations stop waiting for others to be fused with. It has no
// clock and does no I/O.
//
// A launch returns at once, so operations would never pile up behind it. But training steps repeat:
// the operation that ended a burst in the last step will end one in this step too.
#pragma once

#include <cstddef>
#include <optional>
#include <unordered_set>

#include "common/deadline.h"
#include "runtime/negotiation/operation.h"

namespace hvd {

class BatchTrigger {
 public:
  // From this size on, packing and unpacking a tensor costs more than a launch of its own.
  static constexpr std::size_t kWorthALaunch = std::size_t{8} << 20;

  // Returns whether this operation and all that wait with it should start now.
  bool note_submitted(const Operation& operation, Clock::time_point now);
  void note_awaited();
  // Call it when the waiting operations have been announced.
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
