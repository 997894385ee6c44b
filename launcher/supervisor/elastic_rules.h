// The limits within which an elastic job may change.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <utility>

#include "common/variables.h"

namespace hvd::launcher {

struct ElasticRules {
  int start_count = 1;
  int min_count = 1;
  int max_count = kMaxRanks;
  std::chrono::seconds slot_timeout{600};
  std::optional<std::chrono::seconds> start_limit;  // The time that a new worker has to call init.
  std::optional<int> reset_limit;
  std::optional<std::pair<int, int>> cooldown_seconds;
  std::uint32_t seed = 0;
};

}  // namespace hvd::launcher
