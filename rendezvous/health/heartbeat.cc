#include "rendezvous/health/heartbeat.h"

#include <fmt/core.h>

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

Registration HealthMonitor::watch_link(std::function<std::chrono::milliseconds()> silence,
                                       int peer) {
  const std::scoped_lock lock(links_mutex_);
  const auto position = links_.insert(links_.end(), {std::move(silence), peer});
  return {this, [this, position](void*) {
            const std::scoped_lock removal(links_mutex_);
            links_.erase(position);
          }};
}

Activity HealthMonitor::activity() {
  const std::scoped_lock lock(source_mutex_);
  return source_ ? source_() : Activity();
}

std::optional<int> HealthMonitor::find_unreachable_peer() {
  const std::scoped_lock lock(links_mutex_);
  for (const Link& link : links_) {
    if (link.silence() >= silence_limit_) return link.peer;
  }
  return std::nullopt;
}

}  // namespace hvd
