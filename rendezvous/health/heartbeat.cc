#include "rendezvous/health/heartbeat.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

namespace hvd {

std::string Wait::describe() const {
  const char* place = stage == Stage::kOnHost ? "" : " on the GPU";
  if (!name.empty()) return fmt::format("{} '{}'{}", kind, name, place);
  return number == 0 ? kind : fmt::format("{} (unnamed operation {}){}", kind, number, place);
}

Registration HealthMonitor::report(std::function<Activity()> source) {
  const std::scoped_lock lock(source_mutex_);
  source_ = std::move(source);
  return {this, [this](void*) {
            const std::scoped_lock removal(source_mutex_);
            source_ = nullptr;
          }};
}

Registration HealthMonitor::report_usage(std::function<Usage(bool)> source) {
  const std::scoped_lock lock(source_mutex_);
  usage_source_ = std::move(source);
  return {this, [this](void*) {
            const std::scoped_lock removal(source_mutex_);
            usage_source_ = nullptr;
          }};
}

Registration HealthMonitor::watch_link(std::function<std::chrono::milliseconds()> silence,
                                       int peer) {
  const std::scoped_lock lock(links_mutex_);
  const auto position = links_.insert(links_.end(), {std::move(silence), peer});
  return {this, [this, position](void*) {
            const std::scoped_lock removal(links_mutex_);
            links_.erase(position);
          }};
}

std::pair<Activity, Usage> HealthMonitor::sample() {
  const std::scoped_lock lock(source_mutex_);
  Activity activity = source_ ? source_() : Activity();
  const bool is_at_standstill = std::exchange(last_activity_, activity) == activity &&
                                std::ranges::any_of(activity, &QueueActivity::is_blocked);
  return {std::move(activity), usage_source_ ? usage_source_(is_at_standstill) : Usage()};
}

std::optional<int> HealthMonitor::find_unreachable_peer() {
  const std::scoped_lock lock(links_mutex_);
  for (const Link& link : links_) {
    if (link.silence() >= silence_limit_) return link.peer;
  }
  return std::nullopt;
}

}  // namespace hvd
