#include "rendezvous/health/vitals.h"

#include <utility>

#include "rendezvous/health/link_health.h"

namespace hvd {

Registration Vitals::report(std::function<Activity()> source) {
  const std::scoped_lock lock(source_mutex_);
  source_ = std::move(source);
  return {this, [this](void*) {
            const std::scoped_lock removal(source_mutex_);
            source_ = nullptr;
          }};
}

Registration Vitals::watch_link(int socket, int peer) {
  keep_probing(socket, silence_limit_);
  const std::scoped_lock lock(links_mutex_);
  const auto position = links_.insert(links_.end(), {socket, peer});
  return {this, [this, position](void*) {
            const std::scoped_lock removal(links_mutex_);
            links_.erase(position);
          }};
}

Activity Vitals::activity() {
  const std::scoped_lock lock(source_mutex_);
  return source_ ? source_() : Activity();
}

std::optional<int> Vitals::find_unreachable_peer() {
  const std::scoped_lock lock(links_mutex_);
  for (const Link& link : links_) {
    if (unanswered_for(link.socket) >= silence_limit_) return link.peer;
  }
  return std::nullopt;
}

}  // namespace hvd
