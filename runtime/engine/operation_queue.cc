#include "runtime/engine/operation_queue.h"

#include <algorithm>
#include <functional>
#include <ranges>
#include <utility>
#include <vector>

namespace hvd {
namespace {

constexpr std::size_t kMaxNameShown = 200;
// A process that uses less than this share of one core counts as idle.
constexpr double kIdleLoad = 0.1;

Wait to_wait(Collective kind, std::string_view scope, std::string_view name,
             std::uint64_t sequence) {
  std::string full_name(scope.substr(0, kMaxNameShown));
  if (!full_name.empty()) full_name += '.';
  full_name += name.substr(0, kMaxNameShown);
  return {.kind = std::string(name_of(kind)), .name = std::move(full_name), .number = sequence};
}

}  // namespace

// Every rank runs the same library, so the hash is the same on each.
std::uint64_t key_of(const Operation& operation) {
  const std::hash<std::string> hash;
  return (hash(operation.description.scope) * 3) + hash(operation.description.name) +
         operation.sequence;
}

void OperationLog::note_finished(const Operation& operation, bool has_succeeded) {
  if (operation.is_awaited_by_graph) meter_.end_block();
  if (!has_succeeded) return;
  const Description& description = operation.description;
  Finished& entry = last_finished_[finished_++ % last_finished_.size()];
  entry.kind = description.kind;
  if (entry.scope != description.scope) entry.scope.assign(description.scope, 0, kMaxNameShown);
  if (entry.name != description.name) entry.name.assign(description.name, 0, kMaxNameShown);
  entry.sequence = operation.sequence;
}

QueueActivity OperationLog::activity(std::span<const Operation* const> pending) {
  QueueActivity activity{.pending_count = pending.size(),
                         .finished_count = finished_,
                         .is_transferring = meter_.is_transferring()};
  const std::uint64_t last_old_ticket = std::exchange(submitted_at_last_report_, submitted_);
  const auto is_old = [&](const Operation* each) { return each->ticket <= last_old_ticket; };
  // Many short-lived operations must not hide the few that are stuck.
  const bool lists_only_old =
      pending.size() > QueueActivity::kMaxWaits && std::ranges::any_of(pending, is_old);
  std::vector<std::pair<std::uint64_t, const Operation*>> listed;
  // A graph that waits for one operation may still be computing the input of another, so it is
  // blocked only if idle.
  const bool is_idle = sample_idleness();
  for (const Operation* operation : pending) {
    activity.is_blocked |= operation->is_awaited || (operation->is_awaited_by_graph && is_idle);
    activity.has_joined |= operation->description.kind == Collective::kJoin;
    if (!lists_only_old || is_old(operation)) listed.emplace_back(key_of(*operation), operation);
  }
  activity.is_cut = listed.size() > QueueActivity::kMaxWaits;
  const auto end = activity.is_cut ? listed.begin() + QueueActivity::kMaxWaits : listed.end();
  std::ranges::partial_sort(listed, end);
  for (const auto& [key, operation] : std::span(listed.begin(), end)) {
    Wait wait = to_wait(*operation);
    wait.key = key;
    if (operation->senders.empty()) activity.waits.push_back(wait);
    for (const int sender : operation->senders | std::views::take(QueueActivity::kMaxWaits)) {
      activity.waits.emplace_back(wait).peer = sender;
    }
  }

  const std::uint64_t kept = std::min<std::uint64_t>(finished_, last_finished_.size());
  for (std::uint64_t index = finished_ - kept; index < finished_; ++index) {
    const auto& [kind, scope, name, sequence] = last_finished_[index % last_finished_.size()];
    activity.last_finished.push_back(to_wait(kind, scope, name, sequence).describe());
  }
  return activity;
}

QueueUsage OperationLog::usage() {
  QueueUsage usage = meter_.take();
  usage.operations = finished_ - std::exchange(finished_at_last_usage_, finished_);
  return usage;
}

bool OperationLog::sample_idleness() {
  const Clock::time_point now = Clock::now();
  const std::clock_t cpu_time = std::clock();
  const std::chrono::duration<double> elapsed = now - std::exchange(sampled_at_, now);
  const auto used = static_cast<double>(cpu_time - std::exchange(cpu_time_, cpu_time));
  return used / CLOCKS_PER_SEC < kIdleLoad * elapsed.count();
}

Wait to_wait(const Operation& operation) {
  const Description& description = operation.description;
  Wait wait = to_wait(description.kind, description.scope, description.name, operation.sequence);
  wait.ticket = operation.ticket;
  wait.peer = is_pairwise(description.kind) ? description.root : 0;
  return wait;
}

std::string describe(const Operation& operation) { return to_wait(operation).describe(); }

}  // namespace hvd
