#include "rendezvous/health/silences.h"

#include <algorithm>
#include <utility>

namespace hvd {

void Silences::hear(Id id) {
  const auto found = watched_.find(id);
  if (found != watched_.end()) found->second = {.limit = found->second.limit};
}

bool Silences::has_answers() const {
  return std::ranges::any_of(watched_, [](const auto& each) { return !each.second.owes_answer; });
}

std::vector<Silences::Id> Silences::advance(Clock::duration elapsed) {
  std::vector<Id> to_ask;
  for (auto& [id, entry] : watched_) {
    if (std::exchange(entry.owes_answer, true)) {
      entry.silence += elapsed;
    } else {
      to_ask.push_back(id);
    }
  }
  return to_ask;
}

Clock::duration Silences::silence_of(Id id) const {
  const auto found = watched_.find(id);
  return found == watched_.end() ? Clock::duration{} : found->second.silence;
}

std::vector<Silences::Id> Silences::expired() const {
  std::vector<Id> ids;
  for (const auto& [id, entry] : watched_) {
    if (entry.silence >= entry.limit) ids.push_back(id);
  }
  return ids;
}

bool Silences::is_overdue(Id id) const {
  const auto found = watched_.find(id);
  return found != watched_.end() && 2 * found->second.silence >= found->second.limit;
}

}  // namespace hvd
