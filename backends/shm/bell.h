// A futex in shared memory, on which ranks sleep until a condition changes.
#pragma once

#include <atomic>
#include <cstdint>

#include "common/deadline.h"

namespace hvd {

// Zero bytes are a valid initial state. No wake-up is lost if the change and the condition use
// sequentially consistent atomics: either the notifier sees the sleeper, or the sleeper sees the
// change.
class Bell {
 public:
  bool has_sleepers() const { return sleepers_ > 0; }

  // Call after the change. Costs no system call while nobody sleeps.
  void ring() {
    if (has_sleepers()) wake_all();
  }

  // Sleeps once, unless `condition` holds. May return early.
  template <typename Condition>
  void sleep_unless(Condition condition, Deadline deadline) {
    ++sleepers_;
    const std::uint32_t seen = rings_;
    if (!condition()) sleep(seen, deadline);
    --sleepers_;
  }

 private:
  void wake_all();
  void sleep(std::uint32_t seen, Deadline deadline);

  std::atomic<std::uint32_t> rings_;
  std::atomic<std::uint32_t> sleepers_;
};

}  // namespace hvd
