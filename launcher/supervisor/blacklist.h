// The hosts that an elastic job avoids, and until when.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <random>
#include <string>
#include <utility>

#include "launcher/supervisor/events.h"

namespace hvd::launcher {

class Blacklist {
 public:
  // Without a cooldown range, a host is blacklisted for good.
  Blacklist(std::optional<std::pair<int, int>> cooldown_seconds, std::uint32_t seed)
      : cooldown_seconds_(std::move(cooldown_seconds)), random_(seed) {}

  // Returns the length of the ban, or nothing if it is permanent.
  std::optional<Clock::duration> ban(const std::string& host, Time now);
  bool contains(const std::string& host) const { return ends_.contains(host); }
  void release(Time now);
  std::optional<Time> next_release() const;

 private:
  std::optional<std::pair<int, int>> cooldown_seconds_;
  std::mt19937 random_;
  std::map<std::string, int> ban_counts_;
  std::map<std::string, Time> ends_;
};

}  // namespace hvd::launcher
