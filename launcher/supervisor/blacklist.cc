#include "launcher/supervisor/blacklist.h"

#include <algorithm>
#include <cmath>

namespace hvd::launcher {

// The random part keeps hosts that failed together from coming back together.
std::optional<Clock::duration> Blacklist::ban(const std::string& host, Time now) {
  ends_[host] = Time::max();
  if (!cooldown_seconds_) return std::nullopt;
  const auto [least, most] = *cooldown_seconds_;
  const double seconds = std::ldexp(least, ++ban_counts_[host]) +
                         std::uniform_real_distribution<double>(0, least)(random_);
  const auto cooldown = std::chrono::duration_cast<Clock::duration>(
      std::chrono::duration<double>(std::min<double>(seconds, most)));
  ends_[host] = now + cooldown;
  return cooldown;
}

void Blacklist::release(Time now) {
  std::erase_if(ends_, [now](const auto& ban) { return ban.second <= now; });
}

std::optional<Time> Blacklist::next_release() const {
  Time next = Time::max();
  for (const auto& [host, end] : ends_) next = std::min(next, end);
  return next == Time::max() ? std::nullopt : std::optional(next);
}

}  // namespace hvd::launcher
